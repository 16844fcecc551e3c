"""Steps that map, replace and write the program's own memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from btl._spi import PAGE, next_serial
from leakcheck._spi import format_size
from mpool._base.alignment import align_up
from mpool._tools.scenario.parse.language import BLOCK, MEMORY, OBJECT, Step
from mpool._tools.scenario.parse.lint import is_whole
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Name, Place
from mpool._tools.scenario.steps.cursor import Cursor, Handler
from mpool._tools.scenario.steps.machine import Absent, Variable
from mpool._tools.scenario.steps.memory import HeapMemory, Pages, Scratch, pieces
from mpool._tools.scenario.steps.outcome import Failure
from mpool._tools.scenario.steps.owned_memory import Array, Owned, PlacedObject, SharedBuffer

DEFAULT_BYTE = 0x01
_MAX_REPLACEMENTS = 1000
# These kinds of memory come from an allocator, which chooses where they lie each time.
_ALLOCATED: dict[str, Callable[[int], HeapMemory | Owned]] = {
    "heap": HeapMemory,
    "array": Array,
    "shared-buffer": SharedBuffer,
}


@contextlib.contextmanager
def _allocating(nbytes: int) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError) as error:
        reason = getattr(error, "strerror", "there is not enough memory")
        raise Failure(f"cannot map {format_size(nbytes)}: {reason}") from None


def _map(cursor: Cursor, step: Step) -> None:
    machine, (name, nbytes) = cursor.machine, step.arguments
    memory, room = step.options.get("memory", "host"), machine.outline.room.get(name.base, 0)
    kind = step.options.get("kind", "private") if memory == "host" else "device"
    with _allocating(nbytes):
        pages = (
            _ALLOCATED[kind](nbytes) if kind in _ALLOCATED else Pages(nbytes, room, kind, machine.alignment)
        )
    variable = Variable(MEMORY, [(pages.address, nbytes)])
    variable.memory = memory
    machine.define(cursor.name(name), variable, pages)


def _change_allocated(cursor: Cursor, step: Step, memory: HeapMemory | Owned) -> None:
    if step.name not in ("unmap", "remap") or not is_whole(step):
        what = "heap memory" if isinstance(memory, HeapMemory) else "an array or a shared buffer"
        raise Mistake(f"{what} is freed with `unmap`, and allocated again with `remap`, only as a whole")
    address, is_kept = memory.address, isinstance(memory, Owned) and memory.is_kept
    memory.free()
    if address and not is_kept:
        cursor.machine.note_freed(address, memory.room, "host")
    if step.name == "remap":
        with _allocating(memory.room):
            memory.allocate()
        cursor.variable(step.arguments[0]).ranges = [(memory.address, memory.room)]


def present(cursor: Cursor, target: Name | Place, kinds: Any = Owned) -> Any:
    """Returns a variable's handle, unless it is memory of these kinds that has been freed."""
    handle = cursor.machine.handle(cursor.name(target))
    if isinstance(handle, kinds) and not handle.address:
        where = "went back to malloc" if isinstance(handle, HeapMemory) else "was freed"
        raise Absent(f"{cursor.name(target)} {where}. Allocate it again, with `remap`")
    return handle


def _resize(cursor: Cursor, step: Step) -> None:
    name, nbytes = step.arguments
    if not isinstance(memory := present(cursor, name), Owned):
        raise Mistake("`resize` takes memory with an owner. Map it with kind=array or kind=shared-buffer")
    variable = cursor.variable(name)
    with _allocating(nbytes):
        memory.resize(nbytes)
    cursor.machine.note_freed(variable.address, variable.nbytes, "host")
    variable.ranges = [(memory.address, nbytes)]


def _object(cursor: Cursor, step: Step) -> None:
    name, place, size = step.arguments
    base, pages = cursor.variable(place), cursor.machine.handle(cursor.name(place))
    address, nbytes = cursor.span(place, size)
    if not (isinstance(pages, Pages) and nbytes):
        raise Mistake(
            "an object has at least one byte, of a mapping that is not heap memory and has no owner"
        )
    variable = Variable(OBJECT, [(address, nbytes)])
    variable.memory, variable.replaced = base.memory, base.replaced
    placed = PlacedObject(pages, address, nbytes, base.memory, is_array=step.options.get("like") != "buffer")
    cursor.machine.define(cursor.name(name), variable, placed)


def _destroy(cursor: Cursor, step: Step) -> None:
    machine, name = cursor.machine, cursor.name(step.arguments[0])
    machine.handle(name).destroy()
    machine.note_freed(*machine.variable(name).ranges[0], machine.variable(name).memory)
    del machine.handles[name]
    machine.end(name)


def _change(cursor: Cursor, step: Step) -> None:
    machine, (place, nbytes) = cursor.machine, step.arguments
    name, variable = cursor.name(place), cursor.variable(place)
    pages = machine.handle(name)
    if isinstance(pages, HeapMemory | Owned):
        _change_allocated(cursor, step, pages)
    else:
        address, nbytes = cursor.span(place, nbytes, after=pages.room - variable.nbytes)
        if address % PAGE or not nbytes:
            raise Mistake(
                f"`{step.name}` works on whole pages. Give a size, and an offset that is a multiple of {PAGE}"
            )
        change = {
            "unmap": pages.unmap,
            "remap": pages.remap,
            "discard": pages.discard,
            "move": pages.move_away,
        }
        try:
            change[step.name](address, align_up(nbytes, PAGE))
        except OSError as error:
            raise Failure(f"the kernel refused: {error.strerror}") from None
        if step.name == "remap":
            variable.ranges = [(variable.address, max(variable.nbytes, address + nbytes - variable.address))]
        if not (step.name == "discard" and pages.is_shared):  # Shared pages outlive a discard.
            _note_replacement(variable, address, address + nbytes)
            machine.note_freed(address, nbytes, variable.memory)
    if step.name == "unmap" and is_whole(step):
        machine.end(name)
    elif step.name == "remap":
        machine.variables.revive(name)


def _note_replacement(variable: Variable, start: int, end: int) -> None:
    variable.replaced.pop((start, end), None)
    variable.replaced[start, end] = next_serial()
    if len(variable.replaced) > _MAX_REPLACEMENTS:
        del variable.replaced[next(iter(variable.replaced))]


def touched_span(cursor: Cursor, place: Place, nbytes: int | None) -> tuple[int, int]:
    """A block's red zones may be touched, to overrun it. Nothing further out is the scenario's."""
    variable, margin = cursor.variable(place), 0
    if variable.kind == BLOCK and variable.session:
        settings = variable.session.runtime._state.context.settings
        margin = settings.red_zone_bytes if settings.checking else 0
    else:
        present(cursor, place, HeapMemory | Owned)
    return cursor.span(place, nbytes, before=margin, after=margin)


def fill(address: int, nbytes: int, byte: int) -> None:
    try:
        with Scratch() as scratch:
            for start, length in pieces(address, nbytes):
                scratch.store(start, bytes([byte]) * length)
    except OSError:
        raise Failure("this memory is not mapped, or not writable") from None


def _write(cursor: Cursor, step: Step) -> None:
    fill(*touched_span(cursor, *step.arguments), step.options.get("byte", DEFAULT_BYTE))


HANDLERS: dict[str, Handler] = {
    "map": _map,
    "unmap": _change,
    "remap": _change,
    "discard": _change,
    "move": _change,
    "resize": _resize,
    "object": _object,
    "destroy": _destroy,
    "write": _write,
}
