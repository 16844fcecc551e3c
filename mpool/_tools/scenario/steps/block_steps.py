"""Steps that allocate, free and lose blocks."""

import ctypes
from typing import Any

from mpool._api.block import Block
from mpool._api.heap import Heap
from mpool._api.registration import Registration
from mpool._base.errors import LimitError
from mpool._tools.scenario.parse.language import BLOCK, HEAP, HOLD, VIEW, Step, as_keywords
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Spot
from mpool._tools.scenario.steps.cache_steps import as_buffer
from mpool._tools.scenario.steps.machine import Machine, Variable
from mpool._tools.scenario.steps.memory_steps import present


def _source(machine: Machine, step: Step) -> Any:
    """The heap or the pool that the step names, or else its runtime."""
    if "heap" in step.options:
        return machine.handle(step.options["heap"])
    return machine.pool(step) if "pool" in step.options else machine.runtime(step)


def _define_block(machine: Machine, step: Step, name: str, block: Block) -> None:
    # Not `block.address`: that would count as the program's reading it, and change the kind of a leak.
    variable = Variable(BLOCK, [(block._address, block.nbytes)], machine.session(step))
    if "heap" in step.options:
        heap = machine.variable(step.options["heap"])
        variable.session, variable.memory = heap.session, heap.memory
    variable.is_permanent = step.options.get("permanent", False)
    machine.define(name, variable, block)


def do_alloc(machine: Machine, step: Step, name: str, nbytes: int) -> None:
    _define_block(machine, step, name, _source(machine, step).alloc(nbytes, **as_keywords(step)))


def do_try_alloc(machine: Machine, step: Step, name: str, nbytes: int) -> None:
    if (block := _source(machine, step).try_alloc(nbytes, **as_keywords(step))) is None:
        raise LimitError("try_alloc gave None")
    _define_block(machine, step, name, block)


def do_alloc_many(machine: Machine, step: Step, name: str, nbytes: int) -> None:
    blocks = _source(machine, step).alloc_many([nbytes] * step.options.get("count", 1), **as_keywords(step))
    for number, block in enumerate(blocks):
        _define_block(machine, step, f"{name}[{number}]", block)


def do_free_many(machine: Machine, step: Step, *names: str) -> None:
    _source(machine, step).free_many(list(map(machine.handle, names)))
    for name in names:
        machine.give_back(name)


def do_empty(machine: Machine, step: Step, name: str, nbytes: int) -> None:
    array = _source(machine, step).empty(nbytes, "uint8", **as_keywords(step))
    machine.define(name, Variable(VIEW, [(array.ctypes.data, nbytes)]), array.data)


def do_numpy_array(machine: Machine, step: Step, name: str, nbytes: int) -> None:
    import numpy

    with _source(machine, step).numpy_allocator(**as_keywords(step)):
        array = numpy.empty(nbytes, "uint8")
    machine.define(name, Variable(VIEW, [(array.ctypes.data, nbytes)]), array.data)


def _memory_for_heap(machine: Machine, over: str) -> object:
    base, source = machine.variable(over), present(machine, over)
    if isinstance(source, Registration | Block):
        return source
    if base.kind == HOLD or base.memory != "host":
        raise Mistake(f"a heap cannot lie over {over}. Give it a registration from `register`")
    return as_buffer(machine, over, source)


def _ranges_of(heap: Heap) -> list[tuple[int, int]]:
    """One for each registration that would leak with it."""
    return [(each._address, each._nbytes) for each in heap._state if each._ticket]


def do_heap(machine: Machine, step: Step, name: str, over: str) -> None:
    base, source = machine.variable(over), _memory_for_heap(machine, over)
    session = base.session if base.pool and base.session else machine.session(step)
    if step.name == "runtime-heap":
        heap = session.runtime.heap(source, **as_keywords(step))
    else:
        pool = base.pool if base.pool and "pool" not in step.options else machine.pool(step)
        heap = pool.heap(source, **as_keywords(step))
    variable = Variable(HEAP, _ranges_of(heap), session)
    variable.memory, variable.is_permanent = (base.base or base).memory, step.options.get("permanent", False)
    machine.define(name, variable, heap)


do_runtime_heap = do_heap


def do_extend(machine: Machine, step: Step, name: str, over: str) -> None:
    heap, variable = machine.handle(name), machine.variable(name)
    heap.extend(_memory_for_heap(machine, over))
    variable.count(-1)
    variable.ranges = _ranges_of(heap)
    variable.count(+1)


def do_close(machine: Machine, step: Step, name: str) -> None:
    machine.handle(name).close()
    if machine.variable(name).is_live:
        machine.give_back(name)


def do_free(machine: Machine, step: Step, spot: Spot) -> None:
    """With an offset, or once the handle is dropped, it frees by address as C would."""
    variable = machine.variable(spot.name)
    by_handle = variable.kind == BLOCK and spot.is_bare and spot.name in machine.handles
    target = machine.handles[spot.name] if by_handle else variable.address + spot.offset
    if step.options or variable.session is None:
        _source(machine, step).free(target)
    elif by_handle:
        machine.handles[spot.name].free()
    else:
        variable.session.runtime.free(target)
    if variable.is_live and not spot.offset:
        variable.count(-1)
        machine.end(spot.name)
    else:
        machine.is_exact &= by_handle  # The address was some other block's.


def do_set_aside(machine: Machine, step: Step, name: str) -> None:
    machine.handle(name).set_aside()
    machine.variable(name).count(-1)


def do_return(machine: Machine, step: Step, name: str) -> None:
    machine.handle(name).return_to_pool()
    machine.end(name)


def do_view(machine: Machine, step: Step, name: str, of: str) -> None:
    view = machine.handle(of).view() if step.name == "view" else machine.handle(of).share().map()
    address = ctypes.addressof(ctypes.c_char.from_buffer(view))
    machine.define(name, Variable(VIEW, [(address, view.nbytes)]), view)


do_share = do_view


def do_address(machine: Machine, step: Step, name: str) -> None:
    _ = machine.handle(name).address


def do_drop(machine: Machine, step: Step, name: str) -> None:
    machine.drop(name)


def do_reserve(machine: Machine, step: Step, nbytes: int) -> None:
    _source(machine, step).reserve(nbytes)


def do_trim(machine: Machine, step: Step) -> None:
    machine.runtime(step).trim()


def do_check(machine: Machine, step: Step) -> None:
    machine.runtime(step).check_blocks()
