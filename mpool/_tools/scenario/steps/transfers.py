"""Steps that use a handle's keys. Over io_uring the bytes really move; elsewhere the transport's books judge."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import btl
from btl._spi import Region, live_region
from mpool._api.batch import Batch
from mpool._cache.segments import Segment
from mpool._tools.scenario.parse.language import Step
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Spot, StaleError
from mpool._tools.scenario.steps.machine import Machine
from mpool._tools.scenario.steps.memory import load, pieces, scratch_file
from mpool._tools.scenario.steps.memory_steps import DEFAULT_BYTE, fill, present
from mpool._tools.scenario.steps.outcome import Failure


class Route(NamedTuple):
    """A part of a handle's bytes, and the region that reaches it."""

    address: int
    nbytes: int
    region: Region
    mover: Any  # The real device, if it can move data.


def segments_of(
    machine: Machine, name: str, only: str | None
) -> Iterator[tuple[str, tuple[int, int], tuple[Segment, ...]]]:
    """For each pool and range. It raises what reading the handle's keys raises."""
    handle, variable = machine.handle(name), machine.variable(name)
    if variable.pool is None:
        by_pool = handle.segments
        for pool in [each for each in by_pool if only in (None, each)]:
            yield pool, variable.ranges[0], by_pool[pool]
    else:
        each_range = handle.segments if isinstance(handle, Batch) else [handle.segments]
        for span, segments in zip(variable.ranges, each_range, strict=True):
            yield variable.pool.name, span, segments


def routes(machine: Machine, name: str, only: str | None = None) -> Iterator[Route]:
    """Fails unless the transport has every key in its books, and they cover every byte."""
    for pool, (address, nbytes), segments in segments_of(machine, name, only):
        transport, _ = machine.transport(pool)
        mover = transport.backend_device if hasattr(transport.backend_device, "write_fixed") else None
        end = address + nbytes
        for segment in segments:
            if (region := live_region(transport, segment.key)) is None:
                raise Failure(f"{name} gives a key that {pool} has deregistered", "dead key")
            if region.address <= address < (reach := min(end, region.address + region.nbytes)):
                yield Route(address, reach - address, region, mover)
                address = reach
        if address < end:
            raise Failure(
                f"the keys of {name} on {pool} leave {end - address:,} of its bytes out", "short key"
            )


def _compare(name: str, route: Route) -> None:
    with scratch_file() as wire:
        for address, nbytes in pieces(route.address, route.nbytes):
            route.mover.write_fixed(wire.fileno(), address, nbytes, route.region.backend_key)
            try:
                ours = load(address, nbytes)
            except OSError:
                raise StaleError(f"the device sent pages of {name} that are no longer mapped") from None
            if (sent := os.pread(wire.fileno(), nbytes, 0)) != ours:
                theirs, mine = next(
                    pair for pair in zip(sent + b"\0", ours, strict=False) if pair[0] != pair[1]
                )
                raise StaleError(
                    f"the device sent {theirs:#04x} where the memory of {name} holds {mine:#04x}"
                )


def _is_stale(machine: Machine, name: str, route: Route) -> bool:
    base = machine.variable(name).base
    return base is not None and any(
        start < route.address + route.nbytes and route.address < end and route.region.key.local < when
        for (start, end), when in list(base.replaced.items())
    )


def do_send(machine: Machine, step: Step, name: str) -> None:
    byte = step.options.get("byte", DEFAULT_BYTE)
    for route in routes(machine, name, step.options.get("pool")):
        if route.mover and step.name == "send":
            _compare(name, route)
        if _is_stale(machine, name, route):
            raise StaleError(f"the key of {name} is for pages that were replaced after they were registered")
        if step.name == "receive" and route.mover:
            with scratch_file() as wire:
                for address, nbytes in pieces(route.address, route.nbytes):
                    os.pwrite(wire.fileno(), bytes([byte]) * nbytes, 0)
                    route.mover.read_fixed(wire.fileno(), address, nbytes, route.region.backend_key)
        elif step.name == "receive" and route.region.memory == "host":
            fill(route.address, route.nbytes, byte)


do_receive = do_send


def do_use(machine: Machine, step: Step, spot: Spot, size: int | None) -> None:
    pool = machine.pool(step)
    if not pool.device.by_address:
        raise Mistake(
            f"{pool.name} finds regions by their keys. Give its transport by-address=yes, or `send`"
        )
    present(machine, spot.name)
    transport, device = machine.transport(pool.name)
    assert device is not None
    with contextlib.suppress(btl.TransportError):  # It is among the violations too, and so fails the step.
        transport.use(device, *machine.span(spot, size), memory=machine.variable(spot.name).memory)
