"""Checks of one open device. Each returns what it saw, or raises `Fault`."""

import contextlib
import mmap
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import btl
from leakcheck._spi import counted, format_size, pinned_bytes
from mpool._base.alignment import align_up
from mpool._base.libc import NO_ACCESS, checked, libc
from mpool._tools.conform.bench import Fault, Probe, Remark, Untestable, settled
from mpool._transport.failures import describe, is_exhaustion

_ROUNDS = 200
_MOST_REGIONS = 20_000
_MOST_BYTES = 64 << 20


def _hold(probe: Probe, count: int) -> tuple[list[Any], Exception | None]:
    """Registers up to `count` regions side by side, and stops at the first failure."""
    start, keys = probe.memory(count * probe.unit), []
    for index in range(count):
        try:
            keys.append(probe.attempt(start + index * probe.unit, probe.size))
        except Exception as error:
            return keys, error
    return keys, None


def _let_go(probe: Probe, keys: list[Any]) -> None:
    for key in keys:
        probe.deregister(key)


def _pins(probe: Probe) -> bool:
    """Whether the kernel counts this device's regions. A software device need not pin."""
    before = pinned_bytes()
    key = probe.register(probe.memory(probe.size), probe.size)
    rose = pinned_bytes() > before
    probe.deregister(key)
    settled(lambda: pinned_bytes() - before)
    return rose


def balance(probe: Probe) -> str:
    keys, error = _hold(probe, probe.room_for(8))
    if error and (not keys or not is_exhaustion(error)):
        raise (Untestable if is_exhaustion(error) else Fault)(f"register failed: {describe(error)}")
    if isinstance(keys[0], btl.Key) and any(keys[0]) and len(set(keys)) < len(keys):
        raise Fault("two live regions have the same key, so deregister cannot tell them apart")
    _let_go(probe, keys[1::2] + keys[::2])
    rounds = max(_ROUNDS, min(probe.device.max_regions or 0, _MOST_REGIONS) + 1)
    address = probe.memory(probe.size)
    for done in range(rounds):
        try:
            probe.deregister(probe.register(address, probe.size))
        except Untestable as exhausted:
            after = f"after {counted(done, 'balanced round')}, {exhausted}"
            raise Fault(f"deregister does not give back what register took: {after}") from None
    return f"{counted(len(keys), 'region')} at once, and {rounds:,} rounds"


def pinned_memory(probe: Probe) -> str:
    with contextlib.suppress(Untestable):
        probe.round_trip()  # A library may pin buffers of its own at first use.
    before = pinned_bytes()
    keys, _ = _hold(probe, probe.room_for(16))
    rise = pinned_bytes() - before
    _let_go(probe, keys)
    if left := settled(lambda: pinned_bytes() - before):
        raise Fault(f"{format_size(left)} is still pinned after every region was deregistered")
    if rise <= 0:
        return "it pins nothing that the kernel counts"
    return f"the kernel's count rose by {format_size(rise)}, and fell back"


def alignment(probe: Probe) -> str:
    step = probe.device.alignment
    address = probe.memory(2 * probe.unit) + step % probe.unit
    what = f"{format_size(step)} at an odd multiple of its declared alignment"
    probe.deregister(probe.register(address, step, what))
    return f"takes {format_size(step)}, aligned to no more"


def overlap(probe: Probe) -> str:
    if not probe.device.overlap or probe.room_for(2) < 2:
        raise Untestable("it declares that regions may not overlap")
    address, before = probe.memory(2 * probe.unit), pinned_bytes()
    outer = min(2 * probe.unit, probe.device.max_region_bytes or 2 * probe.unit)
    for nbytes in (probe.size, outer):
        first = probe.register(address, nbytes)
        held = pinned_bytes()
        second = probe.register(address, probe.size, "an overlapping range, though it declares overlap,")
        probe.deregister(second, "an overlapping region")
        if pinned_bytes() < held > before:
            raise Fault("deregistering a region unpinned pages that an overlapping region still holds")
        probe.deregister(first, "an overlapped region")
    return "equal and nested regions are independent"


def by_address(probe: Probe) -> str:
    """Regions are the exact bytes of objects, which may share a page, and which any thread may free."""
    if not probe.device.by_address:
        raise Untestable("it does not declare that it finds regions by address")
    nbytes = min(align_up(100, probe.device.alignment), probe.size)
    address, before = probe.memory(2 * probe.unit), pinned_bytes()
    first = probe.register(address, nbytes)
    if probe.room_for(2) == 2:
        held = pinned_bytes()
        second = probe.register(address + nbytes, nbytes, "the bytes that follow a region")
        probe.deregister(second, "a region next to another")
        if pinned_bytes() < held > before:
            raise Fault("deregistering a region unpinned a page that its neighbour still holds")
    with ThreadPoolExecutor(1) as other:
        other.submit(probe.deregister, first, "a region on the thread that frees its memory").result()
    probe.deregister(probe.register(address, probe.size, "a new range at a deregistered address"))
    return "neighbours are independent, and another thread can deregister"


def access(probe: Probe) -> str:
    declared, address = probe.device.access, probe.memory(probe.size)
    for asked in (declared, declared & btl.Access.LOCAL_WRITE, declared & btl.Access.REMOTE_READ):
        what = f"a range for {asked.name or 'NONE'}, which it declares,"
        probe.deregister(probe.register(address, probe.size, what, asked))
    grants = f"grants {declared.name or 'NONE'}"
    if probe.device.needs_writable:
        return grants
    checked(libc.mprotect(address, probe.size, mmap.PROT_READ))
    what = "read-only pages, though it does not declare needs_writable,"
    probe.deregister(probe.register(address, probe.size, what, declared & btl.Access.REMOTE_READ))
    return f"{grants}, and takes read-only pages"


def region_size(probe: Probe) -> str:
    cap = probe.device.max_region_bytes
    nbytes = max(min(cap or _MOST_BYTES, _MOST_BYTES), probe.size)
    what = f"{format_size(nbytes)}, though max_region_bytes is {cap and format_size(cap)},"
    while True:
        try:
            probe.deregister(probe.register(probe.memory(nbytes), nbytes, what))
            return f"takes {format_size(nbytes)} at once"
        except Untestable:  # Exhaustion is a fair answer to any size.
            probe.forget_memory()
            if (nbytes := nbytes // 4 // probe.unit * probe.unit) == 0:
                raise


def region_count(probe: Probe) -> str:
    declared = probe.device.max_regions
    wanted = min(declared or 256, 1024, max(_MOST_BYTES // probe.unit, 1))
    keys, error = _hold(probe, wanted)
    _let_go(probe, keys)
    if error and not is_exhaustion(error):
        raise Fault(
            f"region {len(keys) + 1} failed ({describe(error)}), though max_regions is {declared}. A full device "
            "must raise ExhaustedError, or return ENOMEM, EAGAIN or ENOSPC, or nothing is evicted for it"
        )
    return f"holds {counted(len(keys), 'region')}" + ", and then says that it is exhausted" * bool(error)


def threading_level(probe: Probe) -> str:
    level = probe.device.threading
    if level == "caller":
        raise Untestable("it declares no more than one call at a time, from the program")

    def side_by_side(work: Callable[[], object], count: int) -> None:
        with ThreadPoolExecutor(count, initializer=threading.Barrier(count).wait) as others:
            futures = [others.submit(work) for _ in range(count)]
        for future in futures:
            if failure := future.exception():
                kind = Untestable if isinstance(failure, Untestable) else Fault
                raise kind(f"it declares threading={level!r}, but on another thread {failure}")

    def churn() -> None:
        address = probe.memory(probe.size)
        for _ in range(_ROUNDS):
            probe.deregister(probe.register(address, probe.size))

    key = probe.register(probe.memory(probe.size), probe.size)
    side_by_side(lambda: probe.deregister(key), 1)
    count = probe.room_for(4) if level == "concurrent" else 1
    side_by_side(churn, count)
    return f"{level}: called from {counted(count, 'other thread')}"


def error_returns(probe: Probe) -> str:
    pins, before = _pins(probe), pinned_bytes()
    nbytes = min(2 * probe.unit, probe.device.max_region_bytes or 2 * probe.unit)
    address = probe.memory(2 * probe.unit)
    hole = address + nbytes // 2 // probe.unit * probe.unit
    # The pages stay mapped, since someone else might map into a real hole.
    checked(libc.mprotect(hole, probe.unit, NO_ACCESS))
    try:
        key = probe.attempt(address, nbytes)
    except Exception as error:
        refusal = error
    else:
        probe.deregister(key, "a range with inaccessible pages")
        if pins:
            raise Fault(
                "register reported success for a range with inaccessible pages, which cannot be pinned"
            )
        raise Remark("it takes inaccessible pages, as a device that pins nothing may")
    if isinstance(refusal, AttributeError | NameError | TypeError | LookupError):
        raise Fault(f"register of inaccessible pages went wrong in its own error path: {describe(refusal)}")
    if left := settled(lambda: pinned_bytes() - before):
        raise Fault(
            f"a register that failed left {format_size(left)} pinned (its range had inaccessible pages)"
        )
    probe.round_trip()
    return "refuses inaccessible pages, leaves nothing pinned, and works on"


def unmapped_region(probe: Probe) -> str:
    key = probe.register(probe.memory(probe.size), probe.size)
    probe.forget_memory()
    probe.deregister(key, "a region whose memory was unmapped")
    return "deregisters a region after its memory has gone"
