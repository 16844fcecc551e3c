"""Making a forked child let go of what it inherited.

A child has copies of its parent's descriptors, but none of its threads. Closing a device or a server in the usual
way would undo the parent's work, and leaving it open would keep the parent's pages pinned or its port taken. So
each such object has a method that drops the child's copies and touches nothing shared, and registers it here.
"""

import os
import weakref
from collections.abc import Callable

_methods: weakref.WeakKeyDictionary[object, weakref.WeakMethod[Callable[[], None]]] = (
    weakref.WeakKeyDictionary()
)


def forget_in_children(owner: object, method: Callable[[], None]) -> None:
    """Have a method of `owner` run in each forked child. This does not keep `owner` alive."""
    _methods[owner] = weakref.WeakMethod(method)


def forget(owner: object) -> None:
    """Run the method that was registered for `owner` now. Running it twice does no harm."""
    if (reference := _methods.get(owner)) and (method := reference()):
        method()


def _forget_all() -> None:
    for owner in list(_methods):
        forget(owner)


os.register_at_fork(after_in_child=_forget_all)
