"""The monitor that sees the system calls of libc and of the dynamic loader: when it is trusted, and for what memory.

Any library can patch over the hooks. So they are trusted only from a test in this process until libc's code next
changes. Their regions are then given up, and the next miss patches what needs it and tests again. The handler itself is
in `_kernels.cache.hooks`.
"""

import ctypes
import mmap
from collections.abc import Callable

from leakcheck._spi import Opaque
from mpool._base.alignment import PAGE
from mpool._base.caller import warn
from mpool._base.interrupts import RLock
from mpool._base.libc import ANONYMOUS, NO_ACCESS, READ_WRITE, checked, libc
from mpool._freshness import patches
from mpool._freshness.mappings import Area, Mappings
from mpool._freshness.userfaultfd import OUT_OF_DESCRIPTORS
from mpool._native import layout
from mpool._native.functions import ExtentAddress
from mpool._native.loader import native
from mpool._state.fork import PerProcess
from mpool._state.tables import process_tables

_MAP_FIXED = 0x10
_OWN_MAPPING_BYTES = 33 << 20  # glibc's threshold for giving a block its own mapping rises to 32 MiB at most.
_malloc = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)(("malloc", libc))
_free = ctypes.CFUNCTYPE(None, ctypes.c_size_t)(("free", libc))
_Call = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * 6)


def _is_resident(page: int) -> bool:
    status = ctypes.c_uint8()
    return libc.mincore(ctypes.c_size_t(page), ctypes.c_size_t(PAGE), ctypes.byref(status)) == 0 and bool(
        status.value & 1
    )


class HooksMonitor(Opaque):
    def __init__(self) -> None:
        self._header = process_tables().header
        self._lock = RLock()  # Guards patching and testing.
        self._is_starting = self._has_worked = self._has_warned = False
        self._problem: str | None = None
        self._tried: tuple[int, bytes] | None = None  # The state of libc in which that problem was found.

    def install(self) -> str | None:
        """Patches libc and tests the hooks, unless they are trusted already. Returns why they cannot be had."""
        if native.check_hooks():
            return None
        with self._lock:
            # A finalizer or a signal handler that registers memory may bring this thread back here.
            if self._is_starting:
                return "hooks: they are being installed"
            if not native.check_hooks() and (self._problem is None or self._tried != self._state_of_libc()):
                try:
                    self._is_starting = True
                    self._patch_and_test()
                finally:
                    self._is_starting = False
            return self._problem and f"hooks: {self._problem}"

    def start(self) -> bool:
        """Returns whether they are trusted. They are never stopped: with no cache open, a hook finds no region."""
        problem = self.install()
        if problem and self._tried and self._has_worked and not self._has_warned:
            self._has_warned = True
            warn(
                f"mpool's memory hooks have stopped working, because another library changed libc ({self._problem}). "
                "While that lasts, idle regions are kept only where userfaultfd is allowed, or with cache='owner'."
            )
        return problem is None

    def _state_of_libc(self) -> tuple[int, bytes]:
        code = self._header.hooked_function
        return self._header.hook_lapses, ctypes.string_at(code, 16) if code else b""

    def _patch_and_test(self) -> None:
        header = self._header
        self._problem, self._tried, lapses = None, None, header.hook_lapses
        try:
            code = patches.patch()
            header.libc_code = layout.Extent(code.start, code.end)
            header.hooked_function = patches.libc_address("munmap")
            words = memoryview(self._state_of_libc()[1]).cast("q")
            if unseen := self._test():
                raise patches.PatchError(f"{unseen} does not reach them")
        except (OSError, patches.PatchError) as error:
            self._problem = getattr(error, "strerror", None) or str(error)
            if getattr(error, "errno", None) not in OUT_OF_DESCRIPTORS:
                self._tried = lapses, self._state_of_libc()[1]
            return
        header.hooked_word, header.hooked_next_word = words
        native.doubt_everything()
        header.hooks_trusted_until = lapses + 1
        self._has_worked = True
        # This settles every doubt, so that even a C caller's first miss can be ordinary.
        files_under(0, PAGE)

    def _is_reported(self, address: int, call: Callable[..., object], *arguments: int) -> bool:
        self._header.hooks_probe = address
        call(*arguments)
        is_reported, self._header.hooks_probe = self._header.hooks_probe == 0, 0
        return is_reported

    def _test(self) -> str | None:
        """Returns a call that the hooks do not see. Each is made by its plain name, and as libc itself makes it."""
        for find in (lambda name: ctypes.cast(libc[name], ctypes.c_void_p).value or 0, patches.libc_address):
            first = checked(libc.mmap(0, 4 * PAGE, READ_WRITE, ANONYMOUS, -1, 0))
            second, third, fourth = range(first + PAGE, first + 4 * PAGE, PAGE)
            calls = {
                "madvise": (first, first, PAGE, mmap.MADV_DONTNEED),
                "mprotect": (first, first, PAGE, NO_ACCESS),
                "mmap": (first, first, PAGE, READ_WRITE, ANONYMOUS | _MAP_FIXED, -1),
                "mremap": (fourth, third, 2 * PAGE, PAGE),
                "syscall": (third, layout.SYSTEM_CALLS.munmap, third, PAGE),
                "munmap": (second, first, 2 * PAGE),
            }
            unseen = [
                name
                for name, (page, *arguments) in calls.items()
                if not self._is_reported(page, _Call(find(name)), *[*arguments, 0, 0, 0, 0][:6])
            ]
            if unseen:
                return unseen[-1]
        if block := _malloc(_OWN_MAPPING_BYTES):
            middle = (block + _OWN_MAPPING_BYTES // 2) & -PAGE
            ctypes.memset(middle, 1, 1)
            # An allocator may keep the block's pages, and then it has nothing to report.
            if not (self._is_reported(middle, _free, block) or _is_resident(middle)):
                return "free"
        return None


def files_under(start: int, end: int) -> list[Area] | None:
    """The shared and file-backed mappings in this range, or None if Linux does not say. The hooks must be trusted."""
    bounds = layout.Extent()
    if not (stamp := native.find_doubts(start, end, ExtentAddress(ctypes.addressof(bounds)))):
        return []
    try:
        with Mappings() as mappings:
            others = [
                area for area in mappings.areas(bounds.start, bounds.end) if not area.is_private_anonymous
            ]
    except OSError:
        return None
    low = bounds.start
    for high, next_low in [*(area[:2] for area in others), (bounds.end, 0)]:
        if low < high:
            native.clear_doubt(low, high, stamp)
        low = next_low
    return [area for area in others if area.start < end and area.end > start]


hooks_monitor = PerProcess(HooksMonitor)
