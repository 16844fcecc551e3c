"""Steps that allocate, free and lose blocks."""

import ctypes

from mpool._api.pool import Pool
from mpool._api.runtime import Runtime
from mpool._tools.scenario.parse.language import BLOCK, VIEW, Step
from mpool._tools.scenario.steps.cursor import Cursor, Handler
from mpool._tools.scenario.steps.machine import Variable


def _heap(cursor: Cursor, step: Step) -> Runtime | Pool:
    return cursor.machine.pool(step) if "pool" in step.options else cursor.machine.session(step).runtime


def _alloc(cursor: Cursor, step: Step) -> None:
    name, nbytes = step.arguments
    options = {key: value for key, value in step.options.items() if key not in ("pool", "runtime")}
    block = _heap(cursor, step).alloc(nbytes, **options)
    # Not `block.address`: that would count as the program's reading it, and change the kind of a leak.
    variable = Variable(BLOCK, [(block._address, nbytes)], cursor.machine.session(step))
    variable.is_permanent = options.get("permanent", False)
    cursor.machine.define(cursor.name(name), variable, block)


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
    _heap(cursor, step).reserve(step.arguments[0])


def _trim(cursor: Cursor, step: Step) -> None:
    cursor.machine.session(step).runtime.trim()


def _check(cursor: Cursor, step: Step) -> None:
    cursor.machine.session(step).runtime.check_blocks()


HANDLERS: dict[str, Handler] = {
    "alloc": _alloc,
    "free": _free,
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
