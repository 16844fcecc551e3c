"""Each package has one handler for a forked child, which runs a list of steps."""

import pytest

from btl._core.fork import run_each


def test_steps_run_in_order_and_a_failure_skips_none():
    ran = []
    with pytest.raises(ZeroDivisionError):
        run_each([lambda: ran.append(1), lambda: 1 / 0, lambda: ran.append(2)])
    assert ran == [1, 2]
