"""Steps that register and release memory."""

import ctypes
import errno
import os
from typing import Any

import btl
from mpool._api.pool import Pool
from mpool._base.errors import InvalidReleaseError, RegistrationError, TransportGoneError
from mpool._cache.segments import Segment
from mpool._native.layout import HIT_ONLY
from mpool._tools.scenario.parse.language import BLOCK, HOLD, PIN, VIEW, Step, as_keywords
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Spot
from mpool._tools.scenario.steps.machine import Machine, Variable
from mpool._tools.scenario.steps.memory import Pages, buffer_at
from mpool._tools.scenario.steps.memory_steps import present
from mpool._tools.scenario.steps.owned_memory import Owned, PlacedObject, keeper_of

_WORD = ctypes.c_uint64


class _CTable(ctypes.Structure):
    """`mpool_cache`, declared from mpool.h as any C caller would."""

    _fields_ = [
        ("struct_size", _WORD),
        ("cache", _WORD),
        ("acquire", ctypes.CFUNCTYPE(ctypes.c_int64, _WORD, _WORD, _WORD, ctypes.c_uint32, ctypes.c_void_p)),
        ("release", ctypes.CFUNCTYPE(ctypes.c_int, _WORD, ctypes.c_int64)),
    ]


def _checked(function: str, status: int) -> int:
    if status >= 0:
        return status
    message = f"mpool_cache.{function} returned -{errno.errorcode.get(-status)} ({os.strerror(-status)})"
    if status == -errno.ENODEV:
        raise TransportGoneError(message)
    if function == "release":
        raise InvalidReleaseError(message)
    raise RegistrationError(message, status=-status)


class Ticket:
    """A hold taken through the C API. It has `segments` and `release`, as a `Registration` does."""

    def __init__(self, pool: Pool, address: int, nbytes: int, flags: int, kept: object) -> None:
        self._table, self._kept = _CTable.from_address(pool.c_api), kept
        region = (_WORD * 5)()
        self._ticket = _checked(
            "acquire", self._table.acquire(self._table.cache, address, nbytes, flags, region)
        )
        self.segments = (Segment(region[0], region[1], btl.Key(*region[2:])),)

    def release(self, after: object = None) -> None:
        if after:
            raise Mistake("a ticket from `acquire` cannot wait for an event. Use `register`")
        _checked("release", self._table.release(self._table.cache, self._ticket))
        self._kept = None


def _hold(
    machine: Machine,
    step: Step,
    name: str,
    spot: Spot,
    pool: Pool,
    ranges: list[tuple[int, int]],
    handle: object,
) -> None:
    variable = Variable(PIN if step.name == "pin" else HOLD, ranges, machine.session(step))
    variable.pool, variable.base = pool, machine.variable(spot.name)
    variable.is_permanent = step.options.get("permanent", step.name == "pin")
    machine.define(name, variable, handle)


def as_buffer(machine: Machine, name: str, source: Any) -> memoryview:
    base = machine.variable(name)
    if base.kind == BLOCK:
        return source.view()  # type: ignore[no-any-return]
    if base.kind == VIEW:
        return source  # type: ignore[no-any-return]
    if isinstance(source, Owned | PlacedObject):
        return memoryview(source.exporter)
    # A buffer made for each step would be an owner that ends at each release, and takes its region with it.
    array = machine.buffers.get(name)
    if array is None or (ctypes.addressof(array), len(array)) != base.ranges[0]:
        array = machine.buffers[name] = buffer_at(base.address, base.nbytes)
        vars(array)["owner"] = source
    view = memoryview(array)
    return view.toreadonly() if isinstance(source, Pages) and source.is_readonly else view


def do_register(machine: Machine, step: Step, name: str, spot: Spot, size: int | None) -> None:
    base, source = machine.variable(spot.name), present(machine, spot.name)
    address, nbytes = machine.span(spot, size)
    pool, whole, options = machine.pool(step), step.options.get("whole", False), as_keywords(step)
    is_buffer = (
        whole or base.kind == VIEW or isinstance(source, Owned) or getattr(source, "is_readonly", False)
    )
    if base.kind == BLOCK and spot.is_bare and size is None:
        handle = pool.register(source, **options)
    elif base.memory == "host" and is_buffer:
        part = as_buffer(machine, spot.name, source)[spot.offset : spot.offset + nbytes]
        handle = pool.register(part, whole=whole, **options)
    else:
        handle = pool.register_range(address, nbytes, memory=base.memory, owner=keeper_of(source), **options)
    _hold(machine, step, name, spot, pool, [(address, nbytes)], handle)


def do_register_many(machine: Machine, step: Step, name: str, spot: Spot, nbytes: int) -> None:
    count, stride = step.options.get("count", 1), step.options.get("stride", nbytes)
    first, _ = machine.span(spot, max(count - 1, 0) * stride + nbytes)
    addresses, memory = [first + index * stride for index in range(count)], machine.variable(spot.name).memory
    pool, owner = machine.pool(step), keeper_of(present(machine, spot.name))
    batch = pool.register_many(addresses, nbytes, memory=memory, owner=owner, **as_keywords(step))
    _hold(machine, step, name, spot, pool, [(address, nbytes) for address in addresses], batch)


def do_acquire(machine: Machine, step: Step, name: str, spot: Spot, size: int | None) -> None:
    (address, nbytes), pool = machine.span(spot, size), machine.pool(step)
    access = step.options.get("access", pool.device.access)
    flags = access.value | (HIT_ONLY if step.options.get("hit-only") else 0)
    machine.is_exact = False
    ticket = Ticket(pool, address, nbytes, flags, keeper_of(present(machine, spot.name)))
    _hold(machine, step, name, spot, pool, [(address, nbytes)], ticket)


def do_release(machine: Machine, step: Step, name: str) -> None:
    signals, event = machine.signals, step.options.get("after", "")
    so_far = signals[event]
    machine.handle(name).release(after=(lambda: signals[event] > so_far) if event else None)
    machine.give_back(name)


def _owned_bytes(machine: Machine, step: Step, name: str) -> memoryview:
    source = present(machine, name)
    if not isinstance(source, Owned | PlacedObject) or machine.variable(name).memory != "host":
        raise Mistake(
            f"`{step.name}` takes host memory with an owner. Use an `object`, or map it with kind=array"
        )
    return memoryview(source.exporter)


def do_pin(machine: Machine, step: Step, name: str, spot: Spot, size: int | None) -> None:
    whole = _owned_bytes(machine, step, spot.name)
    (address, nbytes), pool = machine.span(spot, size), machine.pool(step)
    pin = pool.pin(whole[spot.offset : spot.offset + nbytes], **as_keywords(step))
    _hold(machine, step, name, spot, pool, [(address, nbytes)], pin)


def do_unpin(machine: Machine, step: Step, name: str) -> None:
    machine.pool(step).unpin(_owned_bytes(machine, step, name))


def do_invalidate(machine: Machine, step: Step, spot: Spot, size: int | None) -> None:
    machine.pool(step).invalidate(*machine.span(spot, size), memory=machine.variable(spot.name).memory)


def do_flush(machine: Machine, step: Step) -> None:
    machine.pool(step).flush()


def do_progress(machine: Machine, step: Step) -> None:
    machine.pool(step).progress()
