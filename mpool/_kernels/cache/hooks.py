"""The handlers for libraries that patch libc. They run on the calling thread, and possibly inside `free`."""

from mpool._kernels.cache.staleness import pages_changed, stop_trusting
from mpool._kernels.compiler.decorators import CInt, builtin, entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import load, load32, tables
from mpool._kernels.core.basics import lock, unlock
from mpool._kernels.core.bits import align_up
from mpool._native import layout

MADV_DONTNEED_LOCKED, MADV_GUARD_INSTALL = 24, 102


@kernel
def hooked_pages_changed(start: int, end: int) -> None:
    if start <= tables().hooks_probe < end:
        tables().hooks_probe = 0
    if tables().hooks_state == layout.MONITOR_RUNNING and start < end:
        lock()
        pages_changed(layout.HOOKED, start, align_up(end, layout.PAGE))
        unlock()


@entry_point
def on_ucm_event(event_type: CInt, event: int, unused: int) -> None:
    """A `ucm_event_callback_t`. The event is an address and a size, or for madvise a result, those, and the advice."""
    if event_type == layout.UCM_EVENT_MADVISE:
        # UCX reports the other advices that discard pages as unmaps.
        advice = load32(event + 24)
        if advice == MADV_DONTNEED_LOCKED or advice == MADV_GUARD_INSTALL:
            hooked_pages_changed(load(event + 8), load(event + 8) + load(event + 16))
    elif event_type == layout.UCM_EVENT_VM_MAPPED:
        # Whatever was here is gone, even if it went unreported. But a growing heap keeps the page that it ended in.
        hooked_pages_changed(align_up(load(event), layout.PAGE), load(event) + load(event + 8))
    else:
        hooked_pages_changed(load(event), load(event) + load(event + 8))


@entry_point
def on_open_mpi_release(address: int, nbytes: int, unused: int, is_from_malloc: CInt) -> None:
    """An `opal_mem_hooks_callback_fn_t`."""
    hooked_pages_changed(address, address + nbytes)


@builtin
def leave_hooks(state: int) -> None:
    lock()
    if tables().hooks_state == layout.MONITOR_RUNNING:
        tables().hooks_state = state
        stop_trusting(layout.HOOKED, 0, layout.EVERYTHING)
    unlock()


@inlined
def hooks_are_intact() -> bool:
    """Another library can patch libc over UCX's hooks at any time, and nothing reports that. So each hit looks."""
    code = tables().hooked_function
    return (
        tables().hooks_state == layout.MONITOR_RUNNING
        and load(code) == tables().hooked_word
        and load(code + 8) == tables().hooked_next_word
        and load32(tables().hooks_alive) != 0
    )


@builtin
def check_hooks() -> int:
    """Whether the hooks can be relied on. If they were overwritten, their regions are given up."""
    if hooks_are_intact():
        return 1
    leave_hooks(layout.MONITOR_FAILED)
    return 0
