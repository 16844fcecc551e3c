"""Scenarios: reading, replaying, exploring and recording `.scn` files. docs/scenarios.md is the manual.

text -> source -> parser (language, values) -> lint -> player (actions, expectations, invariants) -> Outcome
"""
