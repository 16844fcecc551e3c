"""The userfaultfd monitor: a native thread that reads unmap events, and invalidates what they touch.

It never needs the GIL, because the thread that unmaps usually holds it, asleep until its event is read. It queues
nothing: an event changes the regions at once, so a burst takes no memory.

A daemon may close every descriptor and open its own files under the same numbers. So the thread has a table of
descriptors to itself, and goes on reading whatever the program does to its copy. That copy is used only for ioctls.
"""

import errno
import select

from leakcheck._spi import I32, I64, Struct, c_struct
from mpool._kernels.cache.hooks import hooks_are_intact, is_changing
from mpool._kernels.cache.staleness import pages_changed, stop_trusting
from mpool._kernels.cache.watches import add_unconfirmed_watch, doubt_watches, note_watch_edges, trim_watches
from mpool._kernels.compiler.decorators import builtin, entry_point, inlined, kernel, outlined
from mpool._kernels.compiler.intrinsics import (
    address_of,
    atomic_add,
    atomic_load,
    entry_address,
    item,
    scratch,
    store,
    store_release,
    tables,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import last_errno, lock, unlock
from mpool._kernels.core.clock import monotonic_nanoseconds
from mpool._kernels.core.file_status import FileStatus, identify
from mpool._native import layout
from mpool._native.layout import Discard

UFFDIO_WRITEPROTECT = 0xC018AA06
EVENT_REMAP, EVENT_REMOVE, EVENT_UNMAP = 0x14, 0x15, 0x16
EVENT_BYTES = 32
DISCARD_SECONDS = 2
MOST_WAIT_NANOSECONDS = 1_000_000
CLOSE_RANGE, CLOSE_RANGE_UNSHARE, LAST_DESCRIPTOR = 436, 2, 0xFFFFFFFF  # The same on every architecture.


@c_struct
class Event(Struct):
    """struct uffd_msg. A remap has its destination in `end`, and only a remap has a `length`."""

    code: I64
    start: I64
    end: I64
    length: I64


@c_struct
class PollRequest(Struct):
    """struct pollfd, with its two shorts as one field."""

    fd: I32
    events: I32


@kernel
def apply_event(event: Event, may_be_hooked: bool) -> None:
    code = event.code & 0xFF
    end = event.start + event.length if code == EVENT_REMAP else event.end
    if code == EVENT_REMOVE:
        discard = item(Discard, tables().discards, tables().discards_seen % layout.DISCARD_SLOTS)
        discard.start = event.start
        discard.end = end
        discard.time = c.time(0)
        tables().discards_seen += 1
    elif code == EVENT_UNMAP:
        trim_watches(event.start, end)
    elif (
        end > event.start
    ):  # The watch moves with the pages. An unmap event follows, if the old place is gone.
        doubt_watches(event.start, end)
        add_unconfirmed_watch(event.end, event.end + event.length)
        note_watch_edges(2)
    # A hook would have left no region valid.
    is_missed = pages_changed(1 << layout.WATCHED, event.start, end, layout.UNMAPPED) or not may_be_hooked
    if is_missed and end > event.start and hooks_are_intact():
        tables().hooks_missed_a_change = 1


@kernel
def read_event(fd: int) -> bool:
    """Returns False for the event that tells the thread to end."""
    event = scratch(Event)
    lock()
    # Raised before read(): munmap returns as soon as the event is read, and a lookup must not slip in between.
    atomic_add(tables().address_of_monitor_busy, 1)
    may_be_hooked = is_changing(0, layout.EVERYTHING)  # Asked first, while the call still waits for us.
    is_event = c.read(fd, address_of(event), EVENT_BYTES) == EVENT_BYTES
    is_last = (
        is_event and event.start == tables().stop_page and tables().monitor_state != layout.MONITOR_RUNNING
    )
    if is_event and not is_last and EVENT_REMAP <= (event.code & 0xFF) <= EVENT_UNMAP:
        apply_event(event, may_be_hooked)
    store_release(tables().address_of_monitor_busy, 0)
    unlock()
    return not is_last


@entry_point
def monitor_main(fd: int) -> int:
    if c.syscall(CLOSE_RANGE, fd + 1, LAST_DESCRIPTOR, CLOSE_RANGE_UNSHARE, 0) != 0:
        store_release(tables().address_of_monitor_ready, -last_errno())
        return 0
    if fd > 0:
        c.syscall(CLOSE_RANGE, 0, fd - 1, 0, 0)
    store_release(tables().address_of_monitor_ready, 1)
    request = scratch(PollRequest)
    request.fd = fd
    while True:
        request.events = select.POLLIN
        if c.poll(address_of(request), 1, -1) > 0 and not read_event(fd):
            break
    c.close(fd)  # Now, since the thread can be joined before Linux has closed its descriptors.
    return 0


@kernel
def is_our_descriptor() -> bool:
    status = scratch(FileStatus)
    is_open = identify(tables().userfaultfd, status)
    return (
        is_open
        and status.inode == tables().userfaultfd_inode
        and status.device == tables().userfaultfd_device
    )


@builtin
def start_monitor(fd: int, thread: int) -> int:
    """Starts the thread, whose id goes to the address `thread`, and waits until it runs. Returns 0 or an errno."""
    status = scratch(FileStatus)
    if not identify(fd, status):
        return last_errno()
    process = tables()
    process.monitor_ready = 0
    failure = c.pthread_create(thread, 0, entry_address("monitor_main"), fd)
    while failure == 0 and atomic_load(process.address_of_monitor_ready) == 0:
        c.sched_yield()
    if failure != 0:
        store(thread, 0)
        return failure
    if process.monitor_ready < 0:
        return -process.monitor_ready
    process.userfaultfd = fd
    process.userfaultfd_inode = status.inode
    process.userfaultfd_device = status.device
    process.monitor_errno = 0
    store_release(process.address_of_monitor_state, layout.MONITOR_RUNNING)
    return 0


@kernel
def leave_running_state(state: int, cause: int) -> None:
    lock()
    if tables().monitor_state == layout.MONITOR_RUNNING:
        tables().monitor_state = state
        tables().monitor_errno = cause
        trim_watches(0, layout.EVERYTHING)
        stop_trusting(layout.WATCHED, 0, layout.EVERYTHING)
    unlock()


@builtin
def check_userfaultfd() -> int:
    """Whether the monitor runs and the program's copy of the descriptor is still ours. If not, the monitor fails."""
    if tables().monitor_state == layout.MONITOR_RUNNING and not is_our_descriptor():
        leave_running_state(layout.MONITOR_FAILED, errno.EBADF)
    return tables().monitor_state == layout.MONITOR_RUNNING


@builtin
def stop_monitor() -> None:
    """Tells the thread to end. With its descriptor go all the watches that are left."""
    is_open = check_userfaultfd()
    leave_running_state(layout.MONITOR_STOPPED, 0)
    if is_open:
        c.close(tables().userfaultfd)
    tables().userfaultfd = -1
    if tables().stop_page != 0:
        c.munmap(tables().stop_page, layout.PAGE)
        lock()  # munmap returns before the thread has looked at the event, which it does holding the lock.
        tables().stop_page = 0
        unlock()


@inlined
def probe_userfaultfd() -> int:
    """An empty write-protect gives EAGAIN while any watched mapping is changing, and otherwise EINVAL."""
    failed = c.ioctl(tables().userfaultfd, UFFDIO_WRITEPROTECT, address_of(scratch(Event)))
    return last_errno() if failed else 0


@outlined
def wait_out_changes() -> int:
    """Threads that free all the time can keep some change in flight for seconds, so the wait has a limit."""
    deadline = monotonic_nanoseconds() + MOST_WAIT_NANOSECONDS
    while True:
        c.sched_yield()
        status = probe_userfaultfd()
        if status != errno.EAGAIN or monotonic_nanoseconds() > deadline:
            return status


@builtin
def sync_unmap_events() -> int:
    """Waits until every change that began before the call has reached the regions. Returns 0 if it cannot tell.

    Linux frees an address before it queues the event, so another thread can map it and get here first.
    """
    if tables().monitor_state != layout.MONITOR_RUNNING:
        return 0
    status = probe_userfaultfd()
    if status == errno.EAGAIN:
        status = wait_out_changes()
    if status != errno.EAGAIN and status != errno.EINVAL:
        leave_running_state(layout.MONITOR_FAILED, errno.EBADF)
    elif atomic_load(tables().address_of_monitor_busy):
        lock()
        unlock()
    return status == errno.EINVAL


@builtin
def was_discarded_lately(start: int, end: int) -> int:
    """Linux reports a discard before it happens. Pinned in between, those pages would be stale unseen."""
    lock()
    seen, since = tables().discards_seen, c.time(0) - DISCARD_SECONDS
    found = False
    for age in range(min(seen, layout.DISCARD_SLOTS)):
        discard = item(Discard, tables().discards, (seen - 1 - age) % layout.DISCARD_SLOTS)
        if discard.time < since or found:
            break
        found = ((discard.start < end) & (discard.end > start)) | (age == layout.DISCARD_SLOTS - 1)
    unlock()
    return found
