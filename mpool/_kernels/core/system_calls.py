"""What a hook may use, even inside `free` or a signal handler: Linux itself, and the lock if it is to be had."""

from leakcheck._spi import I64, Struct, c_struct
from mpool._kernels.compiler.assertions import CHECKED
from mpool._kernels.compiler.decorators import inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    address_of,
    atomic_add,
    load32,
    scratch,
    system_call,
    tables,
    this_thread,
)
from mpool._kernels.core import externals as c
from mpool._kernels.core.clock import Timespec, set_deadline
from mpool._native.layout import SYSTEM_CALLS

GETTID = SYSTEM_CALLS.gettid
MUTEX_OWNER = 8  # Where glibc's pthread_mutex_t has the id of the thread that holds it.
MOST_LOCK_NANOSECONDS = 500_000_000


@c_struct
class SystemCall(Struct):
    """hooks.S fills it in, and restores the registers from it."""

    number: I64
    first: I64
    second: I64
    third: I64
    fourth: I64
    fifth: I64
    sixth: I64


@inlined
def make(hooked: SystemCall) -> int:
    """Each return costs a wrong prediction after a system call, so a hook makes its call from one frame."""
    return system_call(
        hooked.number, hooked.first, hooked.second, hooked.third, hooked.fourth, hooked.fifth, hooked.sixth
    )


@kernel
def ask_linux(number: int, first: int, second: int, third: int) -> int:
    return system_call(number, first, second, third, 0, 0, 0)


@kernel
def wait_for_lock() -> bool:
    """The holder may be this very thread, under a signal handler. It may also have been stopped, or left behind by a
    fork that ran no handlers. So after one wait in vain, no hook waits until the lock has been free again."""
    mutex, deadline = tables().address_of_lock, scratch(Timespec)
    if tables().hook_has_stalled or load32(mutex + MUTEX_OWNER) == ask_linux(GETTID, 0, 0, 0):
        return False
    set_deadline(deadline, MOST_LOCK_NANOSECONDS)
    is_taken = c.pthread_mutex_timedlock(mutex, address_of(deadline)) == 0
    tables().hook_has_stalled = not is_taken
    return is_taken


@kernel
def lock_in_hook() -> bool:
    """If the lock cannot be had, that is a lapse: the next lookup gives up every region that relies on the hooks."""
    if c.pthread_mutex_trylock(tables().address_of_lock) != 0 and not wait_for_lock():
        atomic_add(tables().address_of_hook_lapses, 1)
        return False
    tables().hook_has_stalled = 0
    if CHECKED:
        tables().lock_holder = this_thread()
    return True


@inlined
def unlock_in_hook() -> None:
    if CHECKED:
        tables().lock_holder = 0
    c.pthread_mutex_unlock(tables().address_of_lock)
