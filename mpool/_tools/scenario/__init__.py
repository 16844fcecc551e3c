"""Scenarios: reading, replaying, exploring and recording `.scn` files. docs/scenarios.md has the steps.

Each folder imports only from those after it: commands, run, steps, parse. record needs only parse.
To add a step, give it a form in parse/language.py, and a function `do_NAME` in a module of steps/. That is called
with the step's arguments, in which the loop counters have been given their values.
"""
