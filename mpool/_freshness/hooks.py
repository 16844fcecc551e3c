"""The monitor that sees unmaps made through libc, by the patches of UCX's libucm.

Any library can patch over them at any time, and nothing reports that. So the hooks are trusted only for the exact
bytes of libc's munmap with which a probe succeeded, and every hit compares those. When they change, the regions are
given up, and the next miss subscribes to whoever patched and probes again.
"""

import ctypes
import mmap
from collections.abc import Callable

from btl import UnavailableError
from leakcheck._spi import Opaque
from mpool._base.alignment import PAGE
from mpool._base.caller import warn
from mpool._base.interrupts import RLock
from mpool._base.libc import ANONYMOUS, READ_WRITE, libc
from mpool._freshness import patchers
from mpool._native import layout
from mpool._native.loader import native
from mpool._state.context import Context
from mpool._state.fork import PerProcess
from mpool._state.tables import process_tables

_MAP_FIXED = 0x10
_OWN_MAPPING_BYTES = 33 << 20  # glibc's threshold for giving a block its own mapping rises to 32 MiB at most.
_malloc = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc", libc))
_free = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(("free", libc))


def why_unavailable() -> str | None:
    """None where monitor="hooks" has a library to use. It loads and patches nothing, so it cannot probe."""
    problem = patchers.why_ucx_cannot_patch()
    return problem and f"hooks: {problem}"


class HooksMonitor(Opaque):
    kind = layout.HOOKED

    def __init__(self) -> None:
        self._header = process_tables().header
        self._lock = RLock()  # Guards subscribing, probing, starting and stopping.
        self._users: set[Context] = set()
        self._code = patchers.munmap_code()
        self._useless_code = b""  # What munmap began with when a look last found no working hooks.
        self._has_worked = self._has_warned = False

    def install(self) -> str | None:
        """Patches libc if nothing has. Returns why the hooks cannot be had, or None."""
        with self._lock:
            if native.check_hooks():
                return None
            # Patching over another library would leave that library's own cache blind.
            was_patched = patchers.is_libc_patched()
            if not was_patched:
                if problem := why_unavailable():
                    return problem
                try:
                    patchers.patch_with_ucx()
                except UnavailableError as error:
                    return f"hooks: {error}"
            if unseen := self._subscribe_and_probe(with_open_mpi=True):
                remedy = (
                    "Another library has patched libc. Turn its memory hooks off"
                    if was_patched
                    else "Leave UCX_MEM_EVENTS and UCX_MEM_MMAP_HOOK_MODE unset, and preload nothing that replaces "
                    "munmap, as tcmalloc does"
                )
                return f"hooks: no event came for {unseen}. {remedy}, or use cache='owner'"
            self._useless_code = b""
            return None

    def enlist(self, user: Context, table: layout.Cache) -> bool:
        if self._code.raw == self._useless_code:  # Every miss on unwatched memory comes here.
            return False
        with self._lock:
            if not (table.open and self._start()):
                return False
            self._users.add(user)
            return True

    def watch(self, user: Context, start: int, end: int) -> bool:
        if native.check_hooks():
            return True
        with self._lock:
            return user in self._users and self._start()

    def dismiss(self, user: Context) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                native.leave_hooks(layout.MONITOR_STOPPED)

    def _start(self) -> bool:
        """Trusts the hooks that are there now, if they work. It patches nothing."""
        header, code = self._header, self._code.raw
        if native.check_hooks():
            return True
        if code == self._useless_code:
            return False
        if self._subscribe_and_probe(with_open_mpi=self._has_worked):
            self._useless_code = code
            if self._has_worked and not self._has_warned:
                self._has_warned = True
                warn(
                    "mpool's memory hooks have stopped working, because another library changed libc's munmap. "
                    "Idle regions are not kept while that lasts, except with cache='owner'."
                )
            return False
        header.hooked_function = ctypes.addressof(self._code)
        header.hooked_word, header.hooked_next_word = memoryview(code).cast("q")
        header.hooks_state = layout.MONITOR_RUNNING
        self._useless_code = b""
        return bool(native.check_hooks())

    def _subscribe_and_probe(self, *, with_open_mpi: bool) -> str | None:
        """Returns a call for which no event came, or None."""
        patchers.subscribe_to_ucx()
        self._header.hooks_alive = ctypes.addressof(self._code)  # Its first bytes are never all zero.
        if open_mpi := patchers.patching_open_mpi():
            path, library, initialized = open_mpi
            self._header.hooks_alive = ctypes.addressof(initialized)
            if with_open_mpi:
                patchers.subscribe_to_open_mpi(path, library)
        unseen = self._probe()
        self._has_worked |= not unseen
        return unseen

    def _is_reported(self, address: int, call: Callable[[], object]) -> bool:
        self._header.hooks_probe = address
        call()
        is_reported, self._header.hooks_probe = self._header.hooks_probe == 0, 0
        return is_reported

    def _probe(self) -> str | None:
        if (page := libc.mmap(0, PAGE, READ_WRITE, ANONYMOUS, -1, 0)) == -1:
            return "mmap"
        # It is called by the address of libc's own code, as `free` calls it. Hooks in import tables see neither.
        munmap = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t)(
            ctypes.addressof(self._code)
        )
        calls = {
            "madvise": lambda: libc.madvise(page, PAGE, mmap.MADV_DONTNEED),
            "mmap with MAP_FIXED": lambda: libc.mmap(page, PAGE, READ_WRITE, ANONYMOUS | _MAP_FIXED, -1, 0),
            "munmap": lambda: munmap(page, PAGE),
        }
        if unseen := [name for name, call in calls.items() if not self._is_reported(page, call)]:
            return unseen[-1]
        if block := _malloc(_OWN_MAPPING_BYTES):
            middle = (block + _OWN_MAPPING_BYTES // 2) & -PAGE
            is_reported = self._is_reported(middle, lambda: _free(block))
            # An allocator may keep the block's pages, and then it has nothing to report.
            if not is_reported and libc.madvise(middle, PAGE, mmap.MADV_NORMAL) != 0:
                return "free"
        return None


hooks_monitor = PerProcess(HooksMonitor)
