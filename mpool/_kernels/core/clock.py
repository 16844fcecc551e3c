"""The time, for the waits that have a limit."""

import time

from leakcheck._spi import I64, Struct, c_struct
from mpool._kernels.compiler.decorators import inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, scratch
from mpool._kernels.core import externals as c

SECOND = 1_000_000_000


@c_struct
class Timespec(Struct):
    seconds: I64
    nanoseconds: I64


@kernel
def nanoseconds_on(clock: int) -> int:
    now = scratch(Timespec)
    c.clock_gettime(clock, address_of(now))
    return now.seconds * SECOND + now.nanoseconds


@inlined
def monotonic_nanoseconds() -> int:
    return nanoseconds_on(time.CLOCK_MONOTONIC)


@kernel
def set_deadline(deadline: Timespec, nanoseconds: int) -> None:
    until = nanoseconds_on(time.CLOCK_REALTIME) + nanoseconds
    deadline.seconds = until // SECOND
    deadline.nanoseconds = until % SECOND


@kernel
def wait_for_semaphore(semaphore: int, nanoseconds: int) -> bool:
    """Returns whether it took the semaphore. A signal ends the wait early."""
    deadline = scratch(Timespec)
    set_deadline(deadline, nanoseconds)
    return c.sem_timedwait(semaphore, address_of(deadline)) == 0
