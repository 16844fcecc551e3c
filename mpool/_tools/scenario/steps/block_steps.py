"""Steps that allocate, free and lose blocks."""

import ctypes
from typing import Any

from mpool._api.allocating import Allocating
from mpool._api.block import Block
from mpool._api.heap import Heap
from mpool._api.registration import Registration
from mpool._base.errors import LimitError
from mpool._tools.scenario.parse.language import BLOCK, HEAP, HOLD, VIEW, Step
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Name
from mpool._tools.scenario.steps.cache_steps import as_buffer
from mpool._tools.scenario.steps.cursor import Cursor, Handler
from mpool._tools.scenario.steps.machine import Variable
from mpool._tools.scenario.steps.memory_steps import present


def _heap(cursor: Cursor, step: Step) -> Allocating:
    if "heap" in step.options:
        return cursor.machine.handle(step.options["heap"])  # type: ignore[no-any-return]
    return cursor.machine.pool(step) if "pool" in step.options else cursor.machine.session(step).runtime


def _options(step: Step) -> dict[str, Any]:
    ours = ("pool", "heap", "runtime", "count")
    return {key.replace("-", "_"): value for key, value in step.options.items() if key not in ours}


def _define_block(cursor: Cursor, step: Step, name: str, block: Block) -> None:
    # Not `block.address`: that would count as the program's reading it, and change the kind of a leak.
    variable = Variable(BLOCK, [(block._address, block.nbytes)], cursor.machine.session(step))
    if "heap" in step.options:
        heap = cursor.machine.variable(step.options["heap"])
        variable.session, variable.memory = heap.session, heap.memory
    variable.is_permanent = step.options.get("permanent", False)
    cursor.machine.define(name, variable, block)


def _alloc(cursor: Cursor, step: Step) -> None:
    (name, nbytes), heap = step.arguments, _heap(cursor, step)
    block = (heap.alloc if step.name == "alloc" else heap.try_alloc)(nbytes, **_options(step))
    if block is None:
        raise LimitError("try_alloc gave None")
    _define_block(cursor, step, cursor.name(name), block)


def _alloc_many(cursor: Cursor, step: Step) -> None:
    name, nbytes = step.arguments
    blocks = _heap(cursor, step).alloc_many([nbytes] * step.options.get("count", 1), **_options(step))
    for number, block in enumerate(blocks):
        _define_block(cursor, step, f"{cursor.name(name)}[{number}]", block)


def _free_many(cursor: Cursor, step: Step) -> None:
    machine, names = cursor.machine, list(map(cursor.name, step.arguments))
    _heap(cursor, step).free_many(list(map(machine.handle, names)))
    for name in names:
        machine.variable(name).count(-1)
        machine.end(name)


def _empty(cursor: Cursor, step: Step) -> None:
    import numpy

    (name, nbytes), heap = step.arguments, _heap(cursor, step)
    if step.name == "empty":
        array = heap.empty(nbytes, "uint8", **_options(step))
    else:
        with heap.numpy_allocator(**_options(step)):
            array = numpy.empty(nbytes, "uint8")
    cursor.machine.define(cursor.name(name), Variable(VIEW, [(array.ctypes.data, nbytes)]), array.data)


def _memory_for_heap(cursor: Cursor, over: Name) -> object:
    base, source = cursor.variable(over), present(cursor, over)
    if isinstance(source, Registration | Block):
        return source
    if base.kind == HOLD or base.memory != "host":
        raise Mistake(f"a heap cannot lie over {cursor.name(over)}. Give it a registration from `register`")
    return as_buffer(cursor.machine, cursor.name(over), source)


def _ranges_of(heap: Heap) -> list[tuple[int, int]]:
    """One for each registration that would leak with it."""
    return [(each._address, each._nbytes) for each in heap._state if each._ticket]


def _open_heap(cursor: Cursor, step: Step) -> None:
    name, over = step.arguments
    machine, base, source = cursor.machine, cursor.variable(over), _memory_for_heap(cursor, over)
    session = base.session if base.pool and base.session else machine.session(step)
    if step.name == "runtime-heap":
        heap = session.runtime.heap(source, **_options(step))
    else:
        pool = base.pool if base.pool and "pool" not in step.options else machine.pool(step)
        heap = pool.heap(source, **_options(step))
    variable = Variable(HEAP, _ranges_of(heap), session)
    variable.memory, variable.is_permanent = (base.base or base).memory, step.options.get("permanent", False)
    machine.define(cursor.name(name), variable, heap)


def _extend(cursor: Cursor, step: Step) -> None:
    name, over = step.arguments
    heap, variable = cursor.machine.handle(name), cursor.machine.variable(name)
    heap.extend(_memory_for_heap(cursor, over))
    variable.count(-1)
    variable.ranges = _ranges_of(heap)
    variable.count(+1)


def _close(cursor: Cursor, step: Step) -> None:
    name, variable = cursor.name(step.arguments[0]), cursor.variable(step.arguments[0])
    cursor.machine.handle(name).close()
    if variable.is_live:
        variable.count(-1)
        cursor.machine.end(name)


def _free(cursor: Cursor, step: Step) -> None:
    """With an offset, or once the handle is dropped, it frees by address as C would."""
    machine, place = cursor.machine, step.arguments[0]
    name, variable, offset = cursor.name(place), cursor.variable(place), place.resolve(cursor.counters)
    by_handle = variable.kind == BLOCK and place.offset is None and name in machine.handles
    target = machine.handles[name] if by_handle else variable.address + offset
    if step.options or variable.session is None:
        _heap(cursor, step).free(target)
    elif by_handle:
        machine.handles[name].free()
    else:
        variable.session.runtime.free(target)
    if variable.is_live and not offset:
        variable.count(-1)
        machine.end(name)
    else:
        machine.is_exact &= by_handle  # The address was some other block's.


def _set_aside(cursor: Cursor, step: Step) -> None:
    cursor.machine.handle(cursor.name(step.arguments[0])).set_aside()
    cursor.variable(step.arguments[0]).count(-1)


def _return(cursor: Cursor, step: Step) -> None:
    name = cursor.name(step.arguments[0])
    cursor.machine.handle(name).return_to_pool()
    cursor.machine.end(name)


def _view(cursor: Cursor, step: Step) -> None:
    name, of = step.arguments
    block = cursor.machine.handle(cursor.name(of))
    view = block.view() if step.name == "view" else block.share().map()
    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    cursor.machine.define(cursor.name(name), Variable(VIEW, [(address, view.nbytes)]), view)


def _address(cursor: Cursor, step: Step) -> None:
    _ = cursor.machine.handle(cursor.name(step.arguments[0])).address


def _drop(cursor: Cursor, step: Step) -> None:
    name = cursor.name(step.arguments[0])
    cursor.machine.handle(name)
    del cursor.machine.handles[name]
    cursor.machine.end(name)


def _reserve(cursor: Cursor, step: Step) -> None:
    (cursor.machine.pool(step) if "pool" in step.options else cursor.machine.session(step).runtime).reserve(
        step.arguments[0]
    )


def _trim(cursor: Cursor, step: Step) -> None:
    cursor.machine.session(step).runtime.trim()


def _check(cursor: Cursor, step: Step) -> None:
    cursor.machine.session(step).runtime.check_blocks()


HANDLERS: dict[str, Handler] = {
    "alloc": _alloc,
    "try-alloc": _alloc,
    "alloc-many": _alloc_many,
    "empty": _empty,
    "numpy-array": _empty,
    "heap": _open_heap,
    "runtime-heap": _open_heap,
    "extend": _extend,
    "close": _close,
    "free": _free,
    "free-many": _free_many,
    "set-aside": _set_aside,
    "return": _return,
    "view": _view,
    "share": _view,
    "address": _address,
    "drop": _drop,
    "reserve": _reserve,
    "trim": _trim,
    "check": _check,
}
