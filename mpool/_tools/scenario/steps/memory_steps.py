"""Steps that map, replace and write the program's own memory."""

from btl._spi import PAGE, next_serial
from leakcheck._spi import format_size
from mpool._base.alignment import align_up
from mpool._tools.scenario.parse.language import BLOCK, MEMORY, Step
from mpool._tools.scenario.parse.lint import is_whole
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Place
from mpool._tools.scenario.steps.cursor import Cursor, Handler
from mpool._tools.scenario.steps.machine import Variable
from mpool._tools.scenario.steps.memory import HeapMemory, Pages, Scratch, pieces
from mpool._tools.scenario.steps.outcome import Failure

DEFAULT_BYTE = 0x01
_MAX_REPLACEMENTS = 1000


def _map(cursor: Cursor, step: Step) -> None:
    machine, (name, nbytes) = cursor.machine, step.arguments
    memory, room = step.options.get("memory", "host"), machine.outline.room.get(name.base, 0)
    kind = step.options.get("kind", "private") if memory == "host" else "device"
    try:
        pages = HeapMemory(nbytes) if kind == "heap" else Pages(nbytes, room, kind, machine.alignment)
    except OSError as error:
        raise Failure(f"cannot map {format_size(nbytes)}: {error.strerror}") from None
    variable = Variable(MEMORY, [(pages.address, nbytes)])
    variable.memory = memory
    machine.define(cursor.name(name), variable, pages)


def _change_heap_memory(cursor: Cursor, step: Step, heap: HeapMemory) -> None:
    if step.name not in ("unmap", "remap") or not is_whole(step):
        raise Mistake("heap memory is freed with `unmap`, and allocated again with `remap`, only as a whole")
    heap.free()
    if step.name == "remap":
        heap.allocate()
        cursor.variable(step.arguments[0]).ranges = [(heap.address, heap.room)]


def _change(cursor: Cursor, step: Step) -> None:
    machine, (place, nbytes) = cursor.machine, step.arguments
    name, variable = cursor.name(place), cursor.variable(place)
    pages = machine.handle(name)
    if isinstance(pages, HeapMemory):
        _change_heap_memory(cursor, step, pages)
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
    elif isinstance(memory := cursor.machine.handle(cursor.name(place)), HeapMemory) and not memory.address:
        raise Mistake(f"{cursor.name(place)} went back to malloc. Allocate it again, with `remap`")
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
    "write": _write,
}
