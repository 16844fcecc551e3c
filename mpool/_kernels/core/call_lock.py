"""The lock around a device's calls. Python takes it as it would an RLock, and a kernel takes it with no GIL."""

from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import entry_point, inlined, kernel
from mpool._kernels.compiler.intrinsics import at, atomic_add, atomic_load, bindings, load
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import new_reference, require_no_lock
from mpool._kernels.core.clock import SECOND, monotonic_nanoseconds, wait_for_semaphore
from mpool._native.layout import EVERYTHING, Cache, Device, HandleFields, Object

# A wait is cut into slices, to look for signals and for teardown in between.
SLICE_NANOSECONDS = 20_000_000
STAND_BACK_MICROSECONDS = 50


@inlined
def holds_call_lock(device: Device) -> bool:
    return device.holder == c.pthread_self()


@inlined
def try_call_lock(device: Device, nanoseconds: int) -> bool:
    semaphore = device.address_of_semaphore
    if c.sem_trywait(semaphore) != 0 and not (nanoseconds > 0 and wait_for_semaphore(semaphore, nanoseconds)):
        return False
    device.holder = c.pthread_self()
    device.depth = 1
    return True


@inlined
def release_call_lock(device: Device) -> None:
    require(holds_call_lock(device), "only the holder of a device's lock releases it")
    device.depth -= 1
    if device.depth == 0:
        device.holder = 0
        c.sem_post(device.address_of_semaphore)


@kernel
def take_call_lock(cache: Cache, patience: int) -> bool:
    """For a kernel that has no GIL. It fails where this thread has the lock already, since it is then in the middle
    of other work on the device.

    Python goes first. It must wake up to take the lock, so a C thread in a loop would otherwise always beat it.
    """
    device = at(Device, cache.device)
    require_no_lock()
    if atomic_load(device.address_of_python_waiters) == 0 and try_call_lock(device, 0):
        return True
    deadline = monotonic_nanoseconds() + patience
    while cache.open and not holds_call_lock(device) and monotonic_nanoseconds() < deadline:
        if atomic_load(device.address_of_python_waiters) != 0:
            c.usleep(STAND_BACK_MICROSECONDS)
        elif try_call_lock(device, SLICE_NANOSECONDS):
            return True
    return False


@kernel
def take_call_lock_for_python(device: Device, patience: int) -> Object:
    """Returns True or False. If a signal handler raises, it returns 0 and has not taken the lock."""
    if holds_call_lock(device):
        device.depth += 1
        return new_reference(bindings().true)
    is_taken = try_call_lock(device, 0)
    while not is_taken and patience > 0:
        began, thread = monotonic_nanoseconds(), c.PyEval_SaveThread()
        atomic_add(device.address_of_python_waiters, 1)
        is_taken = try_call_lock(device, min(patience, SLICE_NANOSECONDS))
        atomic_add(device.address_of_python_waiters, -1)
        c.PyEval_RestoreThread(thread)
        if not is_taken and c.PyErr_CheckSignals() != 0:
            return 0
        patience -= monotonic_nanoseconds() - began
    return new_reference(bindings().true if is_taken else bindings().false)


@entry_point
def call_lock_acquire(this: Object, arguments: int, count: int, names: Object) -> Object:
    """`acquire()`, or `acquire(True, seconds)`, where a negative number is no limit."""
    seconds = c.PyFloat_AsDouble(load(arguments + 8)) if count == 2 else -1.0
    patience = int(seconds * SECOND) if 0 <= seconds < EVERYTHING // SECOND else EVERYTHING
    return take_call_lock_for_python(at(Device, at(HandleFields, this).table), patience)


@entry_point
def call_lock_release(this: Object, arguments: int, count: int, names: Object) -> Object:
    release_call_lock(at(Device, at(HandleFields, this).table))
    return new_reference(bindings().none)
