"""The public `Report`, and one module for each report format.

To add a format:

1. Write a module here with a function `render(findings) -> str`. gitlab.py is a short example, whose `alerts` gives one
   row for each finding. Pass every name and path from the program through `printable`, so that it stays text.
2. In `leakcheck._command.options`, add an option to `Options`.
3. Add a row to `Outputs` in `leakcheck._command.outputs`.
4. Describe it in docs/leakcheck.md.
"""
