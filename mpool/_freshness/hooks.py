"""The monitor that sees unmaps made through libc, by the hooks of UCX's libucm."""

import ctypes

from leakcheck._spi import Opaque
from mpool._base.interrupts import RLock
from mpool._base.libc import libc
from mpool._native import layout
from mpool._native.loader import native, symbol_address
from mpool._state.context import Context
from mpool._state.fork import PerProcess
from mpool._state.tables import process_tables

_VM_UNMAPPED = 1 << 17


class HooksMonitor(Opaque):
    kind = layout.HOOKED

    def __init__(self) -> None:
        self._header = process_tables().header
        self._lock = RLock()
        self._users: set[Context] = set()
        self._is_installed = False

    def install(self) -> str | None:
        """Patches libc if UCX has not. Returns why the hooks cannot be had, or None."""
        with self._lock:
            if not self._is_installed:
                try:
                    ctypes.CDLL("libucs.so.0")
                    library = ctypes.CDLL("libucm.so.0")
                except OSError as error:
                    return f"hooks: {error}. Install UCX, or mpool's `hooks` extra"
                handler = ctypes.c_void_p(symbol_address("on_hooked_unmap"))
                if library.ucm_set_event_handler(_VM_UNMAPPED, 0, handler, None) or library.ucm_test_events(
                    _VM_UNMAPPED
                ):
                    return "hooks: UCX could not install them"
                self._is_installed = True
            return None

    def enlist(self, user: Context, table: layout.Cache) -> bool:
        with self._lock:
            if not (table.open and self._is_installed):
                return False
            self._users.add(user)
            header = self._header
            if header.hooks_state == layout.MONITOR_STOPPED:
                header.hooked_function = ctypes.cast(libc.munmap, ctypes.c_void_p).value or 0
                header.hooked_word, header.hooked_next_word = (ctypes.c_int64 * 2).from_address(
                    header.hooked_function
                )
                header.hooks_state = layout.MONITOR_RUNNING
            return header.hooks_state == layout.MONITOR_RUNNING

    def watch(self, user: Context, start: int, end: int) -> bool:
        return bool(native.check_hooks())

    def dismiss(self, user: Context) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                native.leave_hooks(layout.MONITOR_STOPPED)


hooks_monitor = PerProcess(HooksMonitor)
