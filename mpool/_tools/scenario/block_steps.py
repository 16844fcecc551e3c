"""Steps that allocate, free and lose blocks."""

import ctypes
from typing import TYPE_CHECKING

import mpool
from mpool._tools.scenario.cursor import Handler
from mpool._tools.scenario.language import BLOCK, VIEW, Step
from mpool._tools.scenario.machine import Variable

if TYPE_CHECKING:
    from mpool._tools.scenario.player import Player


def _heap(player: "Player", step: Step) -> mpool.Runtime | mpool.Pool:
    return player.machine.pool(step) if "pool" in step.options else player.machine.session(step).runtime


def _alloc(player: "Player", step: Step) -> None:
    name, nbytes = step.arguments
    options = {key: value for key, value in step.options.items() if key not in ("pool", "runtime")}
    block = _heap(player, step).alloc(nbytes, **options)
    # Not `block.address`: that would count as the program's reading it, and change the kind of a leak.
    variable = Variable(BLOCK, [(block._address, nbytes)], player.machine.session(step))
    variable.is_permanent = options.get("permanent", False)
    player.machine.define(player.name(name), variable, block)


def _free(player: "Player", step: Step) -> None:
    """With an offset, or once the handle is dropped, it frees by address as C would."""
    machine, place = player.machine, step.arguments[0]
    name, variable, offset = player.name(place), player.variable(place), place.resolve(player.counters)
    by_handle = variable.kind == BLOCK and place.offset is None and name in machine.handles
    target = machine.handles[name] if by_handle else variable.address + offset
    if step.options or variable.session is None:
        _heap(player, step).free(target)
    elif by_handle:
        machine.handles[name].free()
    else:
        variable.session.runtime.free(target)
    if variable.is_live and not offset:
        variable.count(-1)
        machine.end(name)
    else:
        machine.is_exact &= by_handle  # The address was some other block's.


def _set_aside(player: "Player", step: Step) -> None:
    player.machine.handle(player.name(step.arguments[0])).set_aside()
    player.variable(step.arguments[0]).count(-1)


def _return(player: "Player", step: Step) -> None:
    name = player.name(step.arguments[0])
    player.machine.handle(name).return_to_pool()
    player.machine.end(name)


def _view(player: "Player", step: Step) -> None:
    name, of = step.arguments
    block = player.machine.handle(player.name(of))
    view = block.view() if step.name == "view" else block.share().map()
    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    player.machine.define(player.name(name), Variable(VIEW, [(address, view.nbytes)]), view)


def _address(player: "Player", step: Step) -> None:
    _ = player.machine.handle(player.name(step.arguments[0])).address


def _drop(player: "Player", step: Step) -> None:
    name = player.name(step.arguments[0])
    player.machine.handle(name)
    del player.machine.handles[name]
    player.machine.end(name)


def _reserve(player: "Player", step: Step) -> None:
    _heap(player, step).reserve(step.arguments[0])


def _trim(player: "Player", step: Step) -> None:
    player.machine.session(step).runtime.trim()


def _check(player: "Player", step: Step) -> None:
    player.machine.session(step).runtime.check_blocks()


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
