"""The lock around the calls of a device that takes one at a time. It is reentrant, and needs no GIL.

If the device names a lock of its own, that one is taken first. Ours is then free, unless the transport lets go of its
own in the middle of a call, as a condition does.
"""

from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import inlined, kernel
from mpool._kernels.compiler.intrinsics import at, atomic_add, atomic_load, bindings, scratch
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import ask, call_method, require_no_lock
from mpool._kernels.core.callbacks import RaisedError, restore_error, take_error
from mpool._kernels.core.clock import SECOND, monotonic_nanoseconds, wait_for_semaphore
from mpool._native.layout import FOR_EVER, SLOWEST_REGISTER, Cache, Device

# A wait is cut into slices, to look for signals and for teardown in between.
SLICE_NANOSECONDS = 20_000_000
STAND_BACK_MICROSECONDS = 50


@inlined
def device_of(cache: Cache) -> Device:
    return at(Device, cache.device)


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
def take_call_lock_for_c(cache: Cache, patience: int) -> bool:
    """Python goes first. It must wake up to take the lock, so a C thread in a loop would otherwise always beat it."""
    device = device_of(cache)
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
def wait_for_call_lock(cache: Cache, patience: int) -> bool:
    """The holder may be waiting for a lock of the transport's that this thread has. So a wait with no other limit
    raises once a device in Python has been in one call for too long."""
    device, is_taken = device_of(cache), False
    began = stalled_since = now = monotonic_nanoseconds()
    calls = device.calls
    while not is_taken and (patience == FOR_EVER or now - began < patience):
        thread = c.PyEval_SaveThread()
        atomic_add(device.address_of_python_waiters, 1)
        is_taken = try_call_lock(device, SLICE_NANOSECONDS)
        atomic_add(device.address_of_python_waiters, -1)
        c.PyEval_RestoreThread(thread)
        now = monotonic_nanoseconds()
        if device.calls != calls:
            calls, stalled_since = device.calls, now
        is_stalled = now - stalled_since > cache.longest_stall * (1 if calls & 1 else SLOWEST_REGISTER)
        if not is_taken and c.PyErr_CheckSignals() != 0:
            break
        if not is_taken and is_stalled and patience == FOR_EVER and device.functions == 0:
            ask(bindings().refuse, cache.python, device.holder or c.pthread_self())
            break
    return is_taken


@kernel
def take_transports_lock(device: Device, patience: int) -> bool:
    seconds = c.PyFloat_FromDouble(-1.0 if patience == FOR_EVER else patience / SECOND)
    answer = (
        call_method(bindings().name_acquire, device.lock, bindings().true, seconds) if seconds != 0 else 0
    )
    c.Py_DecRef(seconds)
    c.Py_DecRef(answer)
    return answer == bindings().true


@kernel
def release_transports_lock(device: Device) -> None:
    earlier = scratch(RaisedError)
    take_error(earlier)
    c.Py_DecRef(call_method(bindings().name_release, device.lock, 0, 0))
    if earlier.kind != 0:
        restore_error(earlier)


@kernel
def take_call_lock(cache: Cache, patience: int) -> bool:
    """For a thread that has the GIL. If it fails, an exception may be set."""
    device = device_of(cache)
    if device.lock != 0 and not take_transports_lock(device, patience):
        return False
    if holds_call_lock(device):
        device.depth += 1
    elif not (try_call_lock(device, 0) or wait_for_call_lock(cache, patience)):
        if device.lock != 0:
            release_transports_lock(device)
        return False
    return True
