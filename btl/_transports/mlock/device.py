"""The mlock device.

The kernel's locks do not nest: one munlock unlocks a page however many regions cover it. So all devices of the
process count their pages together, and a deregister unlocks only the pages that no other region covers. Of those,
it spares the ones that the program has locked for itself.
"""

import ctypes
import errno
import itertools

from btl._core.bits import PAGE, align_down, align_up
from btl._core.device_state import DeviceState
from btl._core.errors import TransportError, describe_memlock_limit, from_errno, unknown_key_error
from btl._core.fork import in_each_child
from btl._core.interrupts import RLock
from btl._core.libc import libc
from btl._core.regions import Key, Request, check_range
from btl._transports.common.shipped import ShippedDevice, SingleDeviceComponent
from btl._transports.mlock.ownership import OwnLocks, has_locked_pages
from btl._transports.mlock.page_counts import PageCounts, Pages

_NAME = "mlock:0"
_MS_ASYNC = 1
_MLOCK_ONFAULT = 1
_MADV_POPULATE_READ = 22

libc.mlock.argtypes = [ctypes.c_size_t, ctypes.c_size_t]
libc.madvise.argtypes = libc.mlock2.argtypes = [ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int]

# The lock guards the counts, the ownership and every device's regions. It is held during the system call too, because
# otherwise an unlock could undo another thread's fresh lock.
_lock = RLock()
_counts, _own = PageCounts(), OwnLocks()
_handles = itertools.count(1)


def _has_hole(address: int, nbytes: int) -> bool:
    return bool(libc.msync(address, nbytes, _MS_ASYNC))


def _unlock(first: int, end: int) -> None:
    address, nbytes = first * PAGE, (end - first) * PAGE
    if not libc.munlock(address, nbytes) or not has_locked_pages(first, end):
        return
    if end - first > 1 and _has_hole(address, nbytes):
        # munlock stops at the first hole, and what lies behind it is still locked.
        middle = (first + end) // 2
        _unlock(first, middle)
        _unlock(middle, end)
    elif libc.munlock(address, nbytes) and not _has_hole(address, nbytes):
        raise TransportError(
            f"{_NAME} cannot unlock {nbytes} bytes at {address:#x}: that would split a mapping, and the "
            "process has as many as the sysctl vm.max_map_count allows",
            status=errno.ENOMEM,
        )


def _lock_error(address: int, nbytes: int, number: int) -> TransportError:
    what = f"{_NAME} cannot lock {nbytes} bytes at {address:#x}"
    # The kernel says ENOMEM for bad addresses too, where evicting other regions would not help.
    if number == errno.ENOMEM and _has_hole(address, nbytes):
        return from_errno(what, errno.EFAULT, "Part of the range is not mapped.")
    if number == errno.ENOMEM and not libc.mlock2(address, nbytes, _MLOCK_ONFAULT):
        return from_errno(what, errno.EFAULT, "Part of the range is PROT_NONE, or past the end of its file.")
    if number in (errno.ENOMEM, errno.EPERM):
        advice = f"{describe_memlock_limit()}. Raise it with `ulimit -l`, or grant CAP_IPC_LOCK."
        return from_errno(what, number, advice)
    return from_errno(what, number)


def _lock_pages(pages: Pages) -> int:
    """Return 0 or an errno."""
    _own.claim_unlocked(*pages)
    # The program's own pages are only faulted in, since mlock would take MLOCK_ONFAULT off its mapping. Where that
    # fails, mlock either does it (before Linux 5.14) or gives the cause.
    unfilled = [
        (first, end)
        for first, end in _own.others(*pages)
        if libc.madvise(first * PAGE, (end - first) * PAGE, _MADV_POPULATE_READ)
    ]
    # Pages that were ours already are locked too, since they may have been replaced since.
    for first, end in _own.ours(*pages) + unfilled:
        if libc.mlock(first * PAGE, (end - first) * PAGE):
            return ctypes.get_errno()
    return 0


class MlockDevice(ShippedDevice[DeviceState]):
    threading = "concurrent"
    keep_idle = False  # A lock dies with munmap and follows mremap.
    _is_charged = True
    # Neither happens to the memory of an object that lives unchanged, and mpool's hooks see both.
    _keeps_idle_for_owners = True

    def __init__(self) -> None:
        self._regions: dict[int, Pages] = {}
        super().__init__(DeviceState(_NAME))

    def register(self, request: Request) -> Key:
        address, nbytes, _, _ = request
        check_range(address, nbytes)
        address, end = align_down(address, PAGE), align_up(address + nbytes, PAGE)
        nbytes, pages = end - address, (address // PAGE, end // PAGE)
        check_range(address, nbytes)
        handle = next(_handles)
        try:
            with _lock:
                self._state.check_open()
                _own.yield_to_mlockall()
                # A region is recorded first and removed last, so close() finds whatever an interrupt leaves.
                self._regions[handle] = pages
                _counts.add(handle, pages)
                if failure := _lock_pages(pages):
                    raise _lock_error(address, nbytes, failure)
            return Key(handle, 0, handle)
        except BaseException:
            with _lock:
                self._drop(handle)
            raise

    def deregister(self, key: Key) -> None:
        with _lock:
            self._state.check_open()
            if not isinstance(key, Key) or key.handle not in self._regions:
                raise unknown_key_error(key, _NAME)
            self._drop(key.handle)

    def _resume_deregister(self, key: Key) -> None:
        """Finishes a deregister that was interrupted, however far it got."""
        with _lock:
            self._drop(key.handle)

    def _drop(self, handle: int) -> None:
        if pages := self._regions.get(handle):
            _own.yield_to_mlockall()
            for gap in _counts.remove(handle, pages):
                for first, end in _own.ours(*gap):
                    _unlock(first, end)
                    _own.mark(first, end, is_ours=False)
            self._regions.pop(handle, None)

    def close(self) -> None:
        with _lock:
            self._state.is_closed = True
            for handle in list(self._regions):
                self._drop(handle)

    def _forget(self) -> None:
        self._state.is_closed = True
        self._regions = {}


class MlockComponent(SingleDeviceComponent):
    name = "mlock"
    _device_class = MlockDevice


def _forget_parents_locks() -> None:
    # A child inherits no memory locks.
    global _lock, _counts, _own
    _lock, _counts, _own = RLock(), PageCounts(), OwnLocks()


in_each_child.append(_forget_parents_locks)
