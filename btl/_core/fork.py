"""Making a forked child let go of what it inherited.

A child has copies of its parent's descriptors, but none of its threads. Closing a device or a server in the usual
way would undo the parent's work, and leaving it open would keep the parent's pages pinned or its port taken. So
each such object has a method that drops the child's copies and touches nothing shared, and registers it here.
"""

import contextlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from btl._core.snapshots import items_of

_methods: dict[weakref.ref[Any], Callable[[Any], None]] = {}


def forget_in_children(owner: object, method: Any) -> None:
    """Have a method of `owner` run in each forked child. This does not keep `owner` alive."""
    _methods[weakref.ref(owner, _methods.pop)] = method.__func__


def _forget_all() -> None:
    for reference, method in items_of(_methods):
        if (owner := reference()) is not None:
            method(owner)


def run_each(steps: list[Callable[[], object]]) -> None:
    """Runs them in order, and goes on after one that fails."""
    with contextlib.ExitStack() as stack:
        for step in reversed(steps):
            stack.callback(step)


in_each_child: list[Callable[[], object]] = [_forget_all]  # A module adds what resets its own state.
os.register_at_fork(after_in_child=lambda: run_each(in_each_child))
