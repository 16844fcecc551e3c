"""Operations in flight. An operation is a stretch of work that may call a transport, so teardown waits for it.

Other code can run in the middle of one: a finalizer, a signal handler, or the transport itself. Work that such code
brings up, like the deregister after a release, is put off until the operation ends.
"""

from _thread import get_ident
from collections.abc import Callable, Container

from leakcheck._spi import Opaque
from mpool._state.fork import PerProcess


class Operations(Opaque):
    def __init__(self) -> None:
        # Each operation's cache and thread, by a token. An operation adds and removes its own entry directly, since
        # a method that did so could be interrupted on its way in.
        self.in_flight: dict[object, tuple[object, int]] = {}
        self.deferred: dict[object, Callable[[], object]] = {}  # By whose work it is.
        self.own_threads: set[int] = (
            set()
        )  # mpool's helpers, which never call a device with threading="caller".

    def threads_in(self, caches: Container[object]) -> list[int]:
        return [thread for cache, thread in list(self.in_flight.values()) if cache in caches]

    def includes_this_thread(self) -> bool:
        this_thread = get_ident()
        return any(thread == this_thread for _, thread in list(self.in_flight.values()))

    def run_deferred(self) -> None:
        if self.deferred and get_ident() not in self.own_threads and not self.includes_this_thread():
            for whose in list(self.deferred):
                if work := self.deferred.pop(whose, None):
                    work()


operations = PerProcess(Operations)
