"""The monitor: a native thread that reads userfaultfd's events and invalidates what they touch.

It never needs the GIL, because the thread that unmaps usually holds it, asleep until its event is read. It
queues nothing: an event changes the regions at once, so a burst takes no memory.
"""

import errno
import select

from leakcheck._spi import I32, I64, Struct, layout
from mpool._kernels.cache.regions import invalidate_range, withdraw
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    address_of,
    at,
    atomic_add,
    atomic_load,
    item,
    scratch,
    store_release,
    tables,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import last_errno, lock, region_at, unlock
from mpool._kernels.core.bits import has_any, kind_of
from mpool._kernels.core.slots import insert_region, leave_tree, vacate_region
from mpool._kernels.core.tree import next_overlap
from mpool._native.layout import (
    DISCARD_SLOTS,
    EVENT_LOG_SLOTS,
    EVERYTHING,
    MONITOR_FAILED,
    MONITOR_RUNNING,
    MONITOR_STOPPED,
    VALID,
    WATCHED,
    Cache,
    Discard,
    Extent,
)

UFFDIO_WRITEPROTECT = 0xC018AA06
EVENT_REMAP, EVENT_REMOVE, EVENT_UNMAP = 0x14, 0x15, 0x16
EVENT_BYTES = 32
DISCARD_SECONDS = 2


@layout
class Event(Struct):
    """struct uffd_msg. A remap has its destination in `end`, and only a remap has a `length`."""

    code: I64
    start: I64
    end: I64
    length: I64


@layout
class PollPair(Struct):
    """Two of struct pollfd, each with its two shorts as one field: events below, results above."""

    events_fd: I32
    events: I32
    stop_fd: I32
    stop: I32


@kernel
def forget_watches(start: int, end: int) -> None:
    """A mapping that lost a part is forgotten whole, and looked up afresh at the next miss."""
    watches = at(Cache, tables().watches)
    index = next_overlap(watches.root, start, end, 0)
    while index != 0:
        leave_tree(watches, index)
        vacate_region(index)
        index = next_overlap(watches.root, start, end, 0)


@kernel
def note_watched(start: int, end: int) -> None:
    hull = tables().ever_watched
    hull.start = min(hull.start, start) if hull.end != 0 else start
    hull.end = max(hull.end, end)


@kernel
def wake_python() -> None:
    if tables().wake_fd >= 0:
        c.eventfd_write(tables().wake_fd, 1)


@kernel
def apply_event(event: Event) -> None:
    code = event.code & 0xFF
    end = event.start + event.length if code == EVENT_REMAP else event.end
    if code == EVENT_REMOVE:
        discard = item(Discard, tables().discards, tables().discards_seen % DISCARD_SLOTS)
        discard.start = event.start
        discard.end = end
        discard.time = c.time(0)
        tables().discards_seen += 1
    else:
        forget_watches(event.start, end)
        note_watched(event.start - 1, end + 1)  # What is left of a mapping that had grown.
    if code == EVENT_REMAP:
        note_watched(event.end, event.end + event.length)
    if tables().event_log != 0:
        entry = item(Extent, tables().event_log, tables().events_logged % EVENT_LOG_SLOTS)
        entry.start = event.start
        entry.end = end
        store_release(tables().address_of_events_logged, tables().events_logged + 1)
    made_work = False
    cache = at(Cache, tables().first_cache)
    while address_of(cache) != 0:
        made_work |= invalidate_range(cache, event.start, end, True)
        cache = at(Cache, cache.next_cache)
    if made_work:
        wake_python()


@kernel
def give_up(cause: int) -> None:
    """Events may be lost from here on, so nothing that depends on them may be hit again."""
    lock()
    if tables().monitor_state == MONITOR_RUNNING:
        tables().monitor_state = MONITOR_FAILED
        tables().monitor_errno = cause
        forget_watches(0, EVERYTHING)
        cache = at(Cache, tables().first_cache)
        while address_of(cache) != 0:
            index = next_overlap(cache.root, 0, EVERYTHING, 0)
            while index != 0:
                if kind_of(region_at(index).state) == WATCHED:
                    withdraw(cache, index, 0)
                index = next_overlap(cache.root, 0, EVERYTHING, index)
            cache.has_work = 1
            cache = at(Cache, cache.next_cache)
        wake_python()
    unlock()


@kernel
def read_event() -> int:
    """Returns 0 or an errno."""
    event = scratch(Event)
    lock()
    # Raised before read(): munmap returns as soon as the event is read, and a lookup must not slip in between.
    atomic_add(tables().address_of_monitor_busy, 1)
    count = c.read(tables().userfaultfd, address_of(event), EVENT_BYTES)
    status = last_errno() if count < 0 else errno.EIO
    if count == EVENT_BYTES and EVENT_REMAP <= (event.code & 0xFF) <= EVENT_UNMAP:
        apply_event(event)
        status = 0
    store_release(tables().address_of_monitor_busy, 0)
    unlock()
    return status


@entry_point
def monitor_main(unused: int) -> int:
    fds = scratch(PollPair)
    fds.events_fd = tables().userfaultfd
    fds.stop_fd = tables().stop_fd
    status = 0
    while status == 0 or status == errno.EAGAIN or status == errno.EINTR:
        fds.events = select.POLLIN
        fds.stop = select.POLLIN
        if c.poll(address_of(fds), 2, -1) < 0:
            status = last_errno()
        elif (fds.events >> 16) & ~select.POLLIN or fds.stop >> 16:
            status = errno.EBADF
        else:
            status = read_event()
    give_up(status)
    # With no reader left, any munmap of a watched range would sleep for ever: this thread's own exit, even.
    # A descriptor that no longer answers as ours was closed by the program, and its number may be another's.
    if probe_userfaultfd() != errno.EBADF:
        c.close(fds.events_fd)
    tables().userfaultfd = -1
    return 0


@inlined
def probe_userfaultfd() -> int:
    """An empty write-protect: EAGAIN while a watched mapping is changing, else EINVAL. EBADF for all else."""
    c.ioctl(tables().userfaultfd, UFFDIO_WRITEPROTECT, address_of(scratch(Event)))
    status = last_errno()
    return status if status == errno.EAGAIN or status == errno.EINVAL else errno.EBADF


@builtin
def sync_unmap_events() -> None:
    """Returns once every change that began before the call has reached the regions.

    Linux frees an address before it queues the event, so another thread can map it and get here first.
    """
    status = errno.EAGAIN
    while status == errno.EAGAIN and tables().monitor_state == MONITOR_RUNNING:
        status = probe_userfaultfd()
        if status == errno.EAGAIN:
            c.sched_yield()
    if status == errno.EBADF:
        give_up(status)
    elif status == errno.EAGAIN or atomic_load(tables().address_of_monitor_busy):
        lock()
        unlock()


@kernel
def watch_covering(start: int, end: int) -> int:
    """The lock is held."""
    index = next_overlap(at(Cache, tables().watches).root, end - 1, start + 1, 0)
    return index if has_any(region_at(index).state, VALID) else 0


@builtin
def find_watch(start: int, end: int, bounds: Extent) -> int:
    """Whether the range lies in a mapping that is known to be watched."""
    sync_unmap_events()
    lock()
    index = watch_covering(start, end)
    bounds.start = region_at(index).start
    bounds.end = region_at(index).end
    unlock()
    return index != 0


@builtin
def was_discarded_lately(start: int, end: int) -> int:
    """Linux reports a discard before it happens. Pinned in between, those pages would be stale unseen."""
    lock()
    seen, since = tables().discards_seen, c.time(0) - DISCARD_SECONDS
    found = False
    for age in range(min(seen, DISCARD_SLOTS)):
        discard = item(Discard, tables().discards, (seen - 1 - age) % DISCARD_SLOTS)
        if discard.time < since or found:
            break
        found = ((discard.start < end) & (discard.end > start)) | (age == DISCARD_SLOTS - 1)
    unlock()
    return found


@builtin
def begin_watch(start: int, end: int) -> None:
    """Notes a mapping before it is watched, so that an event in between takes the note away."""
    lock()
    forget_watches(start, end)
    note_watched(start, end)
    insert_region(at(Cache, tables().watches), start, end, 0)
    unlock()


@builtin
def confirm_watch(start: int, end: int) -> None:
    lock()
    region = region_at(next_overlap(at(Cache, tables().watches).root, start, end, 0))
    if region.start == start and region.end == end:
        region.state |= VALID
    unlock()


@builtin
def stop_monitor(thread: int) -> None:
    """Joins the thread whose id is at this address. It needs no GIL, so it cannot keep us waiting."""
    lock()
    tables().monitor_state = MONITOR_STOPPED
    tables().wake_fd = -1
    tables().ever_watched.end = 0
    forget_watches(0, EVERYTHING)
    unlock()
    # The write fails only if the program closed the descriptor. The thread then ends at its next event.
    if c.eventfd_write(tables().stop_fd, 1) == 0:
        c.pthread_join(atomic_load(thread), 0)
    store_release(thread, 0)
