"""Steps that map, replace, write and track the program's own memory."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import leakcheck
from btl._spi import PAGE, next_serial
from leakcheck._spi import format_size
from mpool._base.alignment import align_up
from mpool._base.errors import InvalidFreeError
from mpool._tools.scenario.parse.language import BLOCK, MEMORY, OBJECT, Step
from mpool._tools.scenario.parse.lint import is_whole
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Spot
from mpool._tools.scenario.steps.machine import Absent, Machine, Variable
from mpool._tools.scenario.steps.memory import HeapMemory, Pages, pieces, store
from mpool._tools.scenario.steps.outcome import Failure
from mpool._tools.scenario.steps.owned_memory import Owned, PlacedObject, new_array, new_shared_buffer

DEFAULT_BYTE = 0x01
_MAX_REPLACEMENTS = 1000
# These kinds of memory come from an allocator, which chooses where they lie each time.
_ALLOCATED: dict[str, Callable[[int], HeapMemory | Owned]] = {
    "heap": HeapMemory,
    "array": partial(Owned, new_array),
    "shared-buffer": partial(Owned, new_shared_buffer),
}


@contextlib.contextmanager
def _allocating(nbytes: int) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        reason = getattr(error, "strerror", "there is not enough memory")
        raise Failure(f"cannot map {format_size(nbytes)}: {reason}") from None


def do_map(machine: Machine, step: Step, name: str, nbytes: int) -> None:
    memory, room = step.options.get("memory", "host"), machine.outline.room.get(step.arguments[0].base, 0)
    kind = step.options.get("kind", "private") if memory == "host" else "device"
    with _allocating(nbytes):
        pages = (
            _ALLOCATED[kind](nbytes) if kind in _ALLOCATED else Pages(nbytes, room, kind, machine.alignment)
        )
    variable = Variable(MEMORY, [(pages.address, nbytes)])
    variable.memory = memory
    machine.define(name, variable, pages)


def present(machine: Machine, name: str, kinds: Any = Owned) -> Any:
    """Returns a variable's handle, unless it is memory of these kinds that has been freed."""
    handle = machine.handle(name)
    if isinstance(handle, kinds) and not handle.address:
        where = "went back to malloc" if isinstance(handle, HeapMemory) else "was freed"
        raise Absent(f"{name} {where}. Allocate it again, with `remap`")
    return handle


def do_resize(machine: Machine, step: Step, name: str, nbytes: int) -> None:
    if not isinstance(memory := present(machine, name), Owned):
        raise Mistake("`resize` takes memory with an owner. Map it with kind=array or kind=shared-buffer")
    variable = machine.variable(name)
    with _allocating(nbytes):
        memory.resize(nbytes)
    machine.note_freed(variable.address, variable.nbytes, "host")
    variable.ranges = [(memory.address, nbytes)]


def do_object(machine: Machine, step: Step, name: str, spot: Spot, size: int | None) -> None:
    base, pages = machine.variable(spot.name), machine.handle(spot.name)
    address, nbytes = machine.span(spot, size)
    if not (isinstance(pages, Pages) and nbytes):
        raise Mistake(
            "an object has at least one byte, of a mapping that is not heap memory and has no owner"
        )
    variable = Variable(OBJECT, [(address, nbytes)])
    variable.memory, variable.replaced = base.memory, base.replaced
    placed = PlacedObject(pages, address, nbytes, base.memory, is_array=step.options.get("like") != "buffer")
    machine.define(name, variable, placed)


def do_destroy(machine: Machine, step: Step, name: str) -> None:
    machine.handle(name).destroy()
    machine.note_freed(*machine.variable(name).ranges[0], machine.variable(name).memory)
    machine.drop(name)


def _change_allocated(machine: Machine, step: Step, variable: Variable, memory: HeapMemory | Owned) -> None:
    if step.name not in ("unmap", "remap") or not is_whole(step):
        what = "heap memory" if isinstance(memory, HeapMemory) else "an array or a shared buffer"
        raise Mistake(f"{what} is freed with `unmap`, and allocated again with `remap`, only as a whole")
    address, is_kept = memory.address, isinstance(memory, Owned) and memory.is_kept
    memory.free()
    if address and not is_kept:
        machine.note_freed(address, memory.room, "host")
    if step.name == "remap":
        with _allocating(memory.room):
            memory.allocate()
        variable.ranges = [(memory.address, memory.room)]


def _change(machine: Machine, step: Step, spot: Spot, size: int | None) -> None:
    variable, pages = machine.variable(spot.name), machine.handle(spot.name)
    if isinstance(pages, HeapMemory | Owned):
        _change_allocated(machine, step, variable, pages)
    else:
        address, nbytes = machine.span(spot, size, after=pages.room - variable.nbytes)
        if address % PAGE or not nbytes:
            raise Mistake(
                f"`{step.name}` works on whole pages. Give a size, and an offset that is a multiple of {PAGE}"
            )
        try:
            getattr(pages, step.name)(address, align_up(nbytes, PAGE))
        except OSError as error:
            raise Failure(f"the kernel refused: {error.strerror}") from None
        if step.name == "remap":
            variable.ranges = [(variable.address, max(variable.nbytes, spot.offset + nbytes))]
        if not (step.name == "discard" and pages.is_shared):  # Shared pages outlive a discard.
            _note_replacement(variable, address, address + nbytes)
            machine.note_freed(address, nbytes, variable.memory)
    if step.name == "unmap" and is_whole(step):
        machine.end(spot.name)
    elif step.name == "remap":
        machine.variables.revive(spot.name)


do_unmap = do_remap = do_discard = do_move = _change


def _note_replacement(variable: Variable, start: int, end: int) -> None:
    variable.replaced.pop((start, end), None)
    variable.replaced[start, end] = next_serial()
    if len(variable.replaced) > _MAX_REPLACEMENTS:
        del variable.replaced[next(iter(variable.replaced))]


def touched_span(machine: Machine, spot: Spot, nbytes: int | None) -> tuple[int, int]:
    """A block's red zones may be touched, to overrun it. Nothing further out is the scenario's."""
    variable, margin = machine.variable(spot.name), 0
    if variable.kind == BLOCK and variable.session:
        settings = variable.session.runtime._state.context.settings
        margin = settings.red_zone_bytes if settings.checking else 0
    else:
        present(machine, spot.name, HeapMemory | Owned)
    return machine.span(spot, nbytes, before=margin, after=margin)


def fill(address: int, nbytes: int, byte: int) -> None:
    try:
        for start, length in pieces(address, nbytes):
            store(start, bytes([byte]) * length)
    except OSError:
        raise Failure("this memory is not mapped, or not writable") from None


def do_write(machine: Machine, step: Step, spot: Spot, size: int | None) -> None:
    fill(*touched_span(machine, spot, size), step.options.get("byte", DEFAULT_BYTE))


def do_track(machine: Machine, step: Step, spot: Spot, size: int | None) -> None:
    address, nbytes = machine.span(spot, size)
    leakcheck.track(address, nbytes, step.options.get("label", spot.name))
    machine.tracked.add(address)


def do_untrack(machine: Machine, step: Step, spot: Spot) -> None:
    address, _ = machine.span(spot, 0)
    try:
        leakcheck.untrack(address)
    except ValueError as error:
        raise InvalidFreeError(str(error)) from None  # As the report names it.
    machine.tracked.discard(address)
