"""The monitor that UCX's libucm provides, by patching libc. Its events come on the unmapping thread, before the call,
and possibly from inside `free`."""

from mpool._kernels.cache.staleness import pages_changed, stop_trusting
from mpool._kernels.compiler.decorators import CInt, builtin, entry_point, inlined
from mpool._kernels.compiler.intrinsics import load, tables
from mpool._kernels.core.basics import lock, unlock
from mpool._kernels.core.bits import align_up
from mpool._native.layout import EVERYTHING, HOOKED, MONITOR_FAILED, MONITOR_RUNNING, PAGE, Extent


@entry_point
def on_hooked_unmap(event_type: CInt, event: Extent, unused: int) -> None:
    """A `ucm_event_callback_t` for UCM_EVENT_VM_UNMAPPED, whose event is an address and a size."""
    if tables().hooks_state == MONITOR_RUNNING and event.end > 0:
        lock()
        pages_changed(HOOKED, event.start, align_up(event.start + event.end, PAGE))
        unlock()


@builtin
def leave_hooks(state: int) -> None:
    lock()
    if tables().hooks_state == MONITOR_RUNNING:
        tables().hooks_state = state
        stop_trusting(HOOKED, 0, EVERYTHING)
    unlock()


@inlined
def hooks_are_intact() -> bool:
    """Another library can patch libc over UCX's hooks at any time, and nothing reports that. So each hit looks."""
    code = tables().hooked_function
    return (
        tables().hooks_state == MONITOR_RUNNING
        and load(code) == tables().hooked_word
        and load(code + 8) == tables().hooked_next_word
    )


@builtin
def check_hooks() -> int:
    """Whether the hooks can be relied on. If they were overwritten, their regions are given up."""
    if hooks_are_intact():
        return 1
    leave_hooks(MONITOR_FAILED)
    return 0
