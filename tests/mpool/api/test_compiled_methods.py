"""Compiled code stands in for some methods, but never for one that the program has replaced."""

import pytest


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("way", ["plain", "wraps", "patch"])
def test_a_wrapper_on_register_stays_and_is_called(program, way, when):
    program("wrapped_register", way, when)
