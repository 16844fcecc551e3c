"""Keeping Ctrl-C from losing what a C call returned, or from leaving a lock held.

Python raises KeyboardInterrupt between two bytecodes. If Ctrl-C arrives during a slow C call, that is just after
the call returns and before its result is stored. In `key = register(...)` the memory is then pinned, but `key` is
never set, so not even a `finally` block can unpin it.

`call_into` makes the call and stores its result inside one C function, `list.extend`, where no bytecode runs. An
`except` or `finally` block then looks in the list to learn whether there is something to undo:

    returned = []
    try:
        return make_key(call_into(returned, register, address, nbytes))
    except BaseException:
        if returned:
            deregister(returned[0])
        raise

A C function that writes its result through a pointer, as UCX's and libfabric's do, needs none of this.

`with lock:` has the same gap on CPython 3.14, which looks for signals after the lock is taken and before the block
is entered (python/cpython#148874). Every lock that the program's own threads take with `with` is therefore this
module's `RLock`.

A KeyboardInterrupt that is raised in a weak reference's callback is printed and lost. So no callback of ours is
written in Python, which rules out `weakref.finalize` and the weak dictionaries. A table of weak references passes its
own `pop`.
"""

import _thread
import sys
import weakref
from collections.abc import Callable
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

_references: dict[object, object] = {}


def call_into(result: list[Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, and also put it in the empty list `result`."""
    result.extend(starmap(function, (arguments,)))
    if not result:  # `extend` takes a StopIteration from the function for the end of its input.
        raise RuntimeError(f"{function!r} raised StopIteration")
    return result[0]


def when_dropped(value: object, function: Callable[..., object], *arguments: object) -> None:
    """Call a C function once `value` has gone."""
    key = object()
    calls = zip(map(_references.pop, [key]), starmap(function, [arguments]), strict=False)
    _references[key] = weakref.ref(value, partial(next, calls))


if TYPE_CHECKING or sys.version_info < (3, 14):
    RLock = _thread.RLock
else:
    # 3.15 closes the gap for signals, but a profiler's or debugger's hook can still raise there.

    class RLock(_thread.RLock):
        """A re-entrant lock that `with` never leaves held.

        Python looks for signals after a call to C, but not after an operator, nor when a Python function returns.
        So `__enter__` is written in Python, and takes the lock through an operator. `__exit__` stays in C, which
        releases the lock before any signal is looked for.
        """

        __slots__ = ()
        __neg__ = _thread.RLock.acquire

        def __enter__(self):
            return -self
