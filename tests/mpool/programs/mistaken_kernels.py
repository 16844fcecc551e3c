"""Builds small kernels, each with one mistake or none, and prints as JSON what the build said of each."""

import json
import os
from pathlib import Path

import numba

from leakcheck._spi import Struct, c_struct
from mpool._kernels.compiler import build
from mpool._kernels.compiler.decorators import KERNELS, builtin, drops_lock, entry_point, kernel, takes_lock
from mpool._kernels.compiler.intrinsics import at
from mpool._kernels.compiler.lock_check import LockError, check_lock
from mpool._kernels.core import basics, externals
from mpool._kernels.core.basics import lock, unlock
from mpool._native.layout import Hold, Object, RegionIndex, Ticket


@takes_lock
@kernel
def take() -> int:
    lock()
    return 1


@drops_lock
@kernel
def give_up() -> None:
    unlock()


@kernel
def pause() -> None:
    unlock()
    lock()


@builtin
def lock_used_well(count: int) -> int:
    while True:
        found = take()
        for step in range(count):
            if step == 3:
                continue
            pause()
        if found:
            break
        unlock()
    give_up()
    return found


@builtin
def lock_held_at_the_end() -> None:
    basics.lock()


@entry_point
def lock_held_on_one_path(count: int) -> int:
    lock()
    if count == 7:
        return 0
    unlock()
    return 1


@builtin
def lock_taken_by_a_callee() -> int:
    return take()


@builtin
def lock_taken_twice() -> None:
    lock()
    take()


@builtin
def lock_dropped_while_free() -> None:
    pause()


@builtin
def lock_taken_by_one_operand(count: int) -> None:
    if count or take():
        unlock()


@builtin
def lock_held_round_a_loop(count: int) -> None:
    for step in range(count):
        lock()
        if step:
            continue
        unlock()


@builtin
def lock_held_after_a_break(count: int) -> None:
    while True:
        lock()
        if count:
            break
        unlock()


@builtin
def lock_held_while_running_python() -> None:
    lock()
    basics.append_int(0, 1)
    unlock()


@takes_lock
@builtin
def lock_left_to_python() -> None:
    lock()


@c_struct
class Pair(Struct):
    hold: Hold
    ticket: Ticket


@kernel
def takes_hold(hold: Hold) -> None:
    return


@kernel
def words_used_well(pair: Pair, index: RegionIndex, hold: Hold) -> Hold:
    takes_hold(0)
    takes_hold(Hold(int(index) << 2))
    pair.hold = hold if index > 0 and hold != pair.hold else -1
    pair.ticket = 0
    return hold or pair.hold if not pair.ticket else 0


@kernel
def words_index_as_hold(index: RegionIndex) -> None:
    takes_hold(index)


@kernel
def words_int_as_hold(number: int) -> None:
    takes_hold(number)


@kernel
def words_positive_literal_as_hold() -> None:
    takes_hold(4)


@kernel
def words_hold_as_int(hold: Hold) -> int:
    return hold


@kernel
def words_ticket_returned_as_hold(ticket: Ticket) -> Hold:
    return ticket


@kernel
def words_compared(hold: Hold, ticket: Ticket) -> bool:
    return hold == ticket


@kernel
def words_in_arithmetic(hold: Hold) -> int:
    return hold >> 2


@kernel
def words_in_one_variable(hold: Hold, ticket: Ticket) -> bool:
    return (hold or ticket) != 0


@kernel
def words_in_the_wrong_field(pair: Pair) -> None:
    pair.hold = pair.ticket


@kernel
def words_converted_directly(ticket: Ticket) -> Hold:
    return Hold(ticket)


@kernel
def words_hold_as_address(hold: Hold) -> Ticket:
    return at(Pair, hold).ticket


@kernel
def words_index_as_object(index: RegionIndex) -> None:
    externals.Py_DecRef(index)


@kernel
def words_object_as_index(value: Object) -> int:
    return basics.region_at(value).start


def outcome(name):
    if name.startswith("words_"):
        try:
            numba.cfunc(KERNELS[name].signature)(KERNELS[name].function)
        except numba.core.errors.NumbaError as error:
            return str(error)
        return ""
    KERNELS.clear()
    KERNELS.update({each: value for each, value in every.items() if each == name or each not in cases})
    try:
        check_lock() if name.endswith("_well") else build.build(Path(os.devnull))
    except LockError as error:
        return str(error).rpartition(": ")[2]
    finally:
        KERNELS.update(every)
    return ""


build.llvm.add_symbol("mpool_takes_hold", id(build))  # Numba links what it compiles.
every = dict(KERNELS)
cases = [name for name in KERNELS if name.startswith(("lock_", "words_"))]
print(json.dumps({name: outcome(name) for name in cases}))
