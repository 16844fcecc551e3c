"""Steps that put someone else's memory under the leak checker. It belongs to no runtime, nor to its report."""

from typing import TYPE_CHECKING

import leakcheck
import mpool
from leakcheck._spi import NAME_BITS, Leak, current_ledger, group_leaks
from mpool._tools.scenario.cursor import Handler
from mpool._tools.scenario.language import Step
from mpool._tools.scenario.machine import Machine

if TYPE_CHECKING:
    from mpool._tools.scenario.player import Player


def tracked_leaks(machine: Machine) -> list[Leak]:
    """What is tracked now, or was when an `exit` judged it."""
    if not machine.tracked:
        return []
    ledger = current_ledger()
    scope = ledger.process_scope
    outstanding = ledger.inspect(("owner", lambda owner: (owner >> NAME_BITS) == scope.number))
    return [*scope.findings().leaks, *group_leaks(each.leak(ledger.names.stacks) for each in outstanding)]


def untrack_all(machine: Machine) -> None:
    """Exploring makes many replays in one process, and a later one may get the same addresses."""
    while machine.tracked:
        leakcheck.untrack(machine.tracked.pop())


def _track(player: "Player", step: Step) -> None:
    address, nbytes = player.span(*step.arguments)
    leakcheck.track(address, nbytes, step.options.get("label", player.name(step.arguments[0])))
    player.machine.tracked.add(address)


def _untrack(player: "Player", step: Step) -> None:
    address, _ = player.span(step.arguments[0], 0)
    try:
        leakcheck.untrack(address)
    except ValueError as error:
        raise mpool.InvalidFreeError(str(error)) from None  # As the report names it.
    player.machine.tracked.discard(address)


HANDLERS: dict[str, Handler] = {"track": _track, "untrack": _untrack}
