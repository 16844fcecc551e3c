"""Work that is put off until the present operation has ended. An operation is a stretch that may call a transport.

Other code can run in the middle of one: a finalizer, a signal handler, or the transport itself. Work that such code
brings up, like the deregister after a release, waits here. The kernels know which threads are in an operation.
"""

from _thread import get_ident
from collections.abc import Callable

from mpool._native.loader import native
from mpool._state.fork import in_each_child

deferred: dict[object, Callable[[], object]] = {}  # By whose work it is.
own_threads: set[int] = set()  # mpool's helpers, which never call a device with threading="caller".
in_each_child.extend((deferred.clear, own_threads.clear))


def includes_this_thread() -> bool:
    return native.current_cache() != 0


def run_deferred() -> None:
    if deferred and get_ident() not in own_threads and not includes_this_thread():
        for whose in list(deferred):
            if work := deferred.pop(whose, None):
                work()
