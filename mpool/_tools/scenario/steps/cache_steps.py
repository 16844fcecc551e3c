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
from mpool._tools.scenario.parse.language import BLOCK, HOLD, PIN, VIEW, Step
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.steps.cursor import Cursor, Handler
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


def _options(step: Step) -> dict[str, Any]:
    return {
        key: step.options[key]
        for key in ("access", "cache", "permanent", "granule", "label")
        if key in step.options
    }


def _hold(cursor: Cursor, step: Step, pool: Pool, ranges: list[tuple[int, int]], handle: object) -> None:
    variable = Variable(PIN if step.name == "pin" else HOLD, ranges, cursor.machine.session(step))
    variable.pool, variable.base = pool, cursor.variable(step.arguments[1])
    variable.is_permanent = step.options.get("permanent", step.name == "pin")
    cursor.machine.define(cursor.name(step.arguments[0]), variable, handle)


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


def _register(cursor: Cursor, step: Step) -> None:
    _, place, size = step.arguments
    base, source = cursor.variable(place), present(cursor, place)
    address, nbytes = cursor.span(place, size)
    pool, whole = cursor.machine.pool(step), step.options.get("whole", False)
    if base.kind == BLOCK and place.offset is None and size is None:
        registration = pool.register(source, **_options(step))
    elif base.memory == "host" and (
        whole or base.kind == VIEW or isinstance(source, Owned) or getattr(source, "is_readonly", False)
    ):
        offset = address - base.address
        registration = pool.register(
            as_buffer(cursor.machine, cursor.name(place), source)[offset : offset + nbytes],
            whole=whole,
            **_options(step),
        )
    else:
        registration = pool.register_range(
            address, nbytes, memory=base.memory, owner=keeper_of(source), **_options(step)
        )
    _hold(cursor, step, pool, [(address, nbytes)], registration)


def _register_many(cursor: Cursor, step: Step) -> None:
    _, place, nbytes = step.arguments
    count, stride = step.options.get("count", 1), step.options.get("stride", nbytes)
    first, _ = cursor.span(place, max(count - 1, 0) * stride + nbytes)
    addresses = [first + index * stride for index in range(count)]
    pool, owner = cursor.machine.pool(step), keeper_of(present(cursor, place))
    batch = pool.register_many(
        addresses, nbytes, memory=cursor.variable(place).memory, owner=owner, **_options(step)
    )
    _hold(cursor, step, pool, [(address, nbytes) for address in addresses], batch)


def _acquire(cursor: Cursor, step: Step) -> None:
    _, place, size = step.arguments
    address, nbytes = cursor.span(place, size)
    pool = cursor.machine.pool(step)
    access = step.options.get("access", pool.device.access)
    flags = access.value | (HIT_ONLY if step.options.get("hit-only") else 0)
    cursor.machine.is_exact = False
    ticket = Ticket(pool, address, nbytes, flags, keeper_of(present(cursor, place)))
    _hold(cursor, step, pool, [(address, nbytes)], ticket)


def _release(cursor: Cursor, step: Step) -> None:
    name, signals, event = (
        cursor.name(step.arguments[0]),
        cursor.machine.signals,
        step.options.get("after", ""),
    )
    so_far = signals[event]
    cursor.machine.handle(name).release(after=(lambda: signals[event] > so_far) if event else None)
    cursor.machine.variable(name).count(-1)
    cursor.machine.end(name)


def _owned_bytes(cursor: Cursor, step: Step, target: Any) -> memoryview:
    source = present(cursor, target)
    if not isinstance(source, Owned | PlacedObject) or cursor.variable(target).memory != "host":
        raise Mistake(
            f"`{step.name}` takes host memory with an owner. Use an `object`, or map it with kind=array"
        )
    return memoryview(source.exporter)


def _pin(cursor: Cursor, step: Step) -> None:
    _, place, size = step.arguments
    whole, (address, nbytes) = _owned_bytes(cursor, step, place), cursor.span(place, size)
    pool, offset = cursor.machine.pool(step), address - cursor.variable(place).address
    _hold(
        cursor, step, pool, [(address, nbytes)], pool.pin(whole[offset : offset + nbytes], **_options(step))
    )


def _unpin(cursor: Cursor, step: Step) -> None:
    cursor.machine.pool(step).unpin(_owned_bytes(cursor, step, step.arguments[0]))


def _invalidate(cursor: Cursor, step: Step) -> None:
    cursor.machine.pool(step).invalidate(
        *cursor.span(*step.arguments), memory=cursor.variable(step.arguments[0]).memory
    )


def _flush(cursor: Cursor, step: Step) -> None:
    cursor.machine.pool(step).flush()


def _progress(cursor: Cursor, step: Step) -> None:
    cursor.machine.pool(step).progress()


HANDLERS: dict[str, Handler] = {
    "register": _register,
    "register-many": _register_many,
    "acquire": _acquire,
    "release": _release,
    "pin": _pin,
    "unpin": _unpin,
    "invalidate": _invalidate,
    "flush": _flush,
    "progress": _progress,
}
