"""Scenarios: reading, replaying, exploring and recording `.scn` files. docs/scenario-language.md has the steps.

text -> source -> parser (language, values) -> lint -> player (*_steps, expectations, invariants) -> Outcome
"""
