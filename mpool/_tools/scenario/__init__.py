"""Scenarios: reading, replaying, exploring and recording `.scn` files. docs/scenarios.md has the steps.

Each folder imports only from those after it: commands, run, steps, parse. record needs only parse.
To add a step, give it a form in parse/language.py, and a handler in the `HANDLERS` of a module in steps/.
"""
