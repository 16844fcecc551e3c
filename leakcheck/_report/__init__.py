"""The public `Report`, and one module for each report format.

To add a format, write a module here with a function `render(findings) -> str`. Then give it an option in
`leakcheck._command.options`, and a row in `Outputs` in `leakcheck._command.outputs`.
"""
