"""Things that a process has one of. A forked child makes its own, and what it inherited never touches those."""

import os
from collections.abc import Callable
from typing import Generic, TypeVar

from btl._spi import run_each
from mpool._base.interrupts import RLock
from mpool._native.cpython import immortal

_Value = TypeVar("_Value")
in_each_child: list[Callable[[], object]] = []
os.register_at_fork(after_in_child=lambda: run_each(in_each_child))


class PerProcess(Generic[_Value]):
    """Call it to get this process's value, which is made at first need.

    In a forked child, `disown` is given the parent's value, to close what it inherited.
    """

    def __init__(self, make: Callable[[], _Value], disown: Callable[[_Value], None] | None = None) -> None:
        self._make, self._disown = make, disown
        self._value: _Value | None = None
        self._making = RLock()
        in_each_child.append(self._start_afresh)

    def __call__(self) -> _Value:
        if self._value is None:
            with self._making:
                if self._value is None:
                    self._value = self._make()
        return self._value

    def _start_afresh(self) -> None:
        inherited, self._value, self._making = self._value, None, RLock()
        if inherited is not None:
            immortal(inherited)  # Its mappings stay readable, and none of its finalizers runs.
            if self._disown:
                self._disown(inherited)
