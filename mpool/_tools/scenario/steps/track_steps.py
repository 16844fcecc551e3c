"""Steps that put someone else's memory under the leak checker. It belongs to no runtime, nor to its report."""

import leakcheck
from leakcheck._spi import NAME_BITS, Leak, current_ledger, group_leaks
from mpool._base.errors import InvalidFreeError
from mpool._tools.scenario.parse.language import Step
from mpool._tools.scenario.steps.cursor import Cursor, Handler
from mpool._tools.scenario.steps.machine import Machine


def tracked_leaks(machine: Machine) -> list[Leak]:
    """Returns the leaks among tracked memory: as they are now, or as they were when an `exit` judged them."""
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


def _track(cursor: Cursor, step: Step) -> None:
    address, nbytes = cursor.span(*step.arguments)
    leakcheck.track(address, nbytes, step.options.get("label", cursor.name(step.arguments[0])))
    cursor.machine.tracked.add(address)


def _untrack(cursor: Cursor, step: Step) -> None:
    address, _ = cursor.span(step.arguments[0], 0)
    try:
        leakcheck.untrack(address)
    except ValueError as error:
        raise InvalidFreeError(str(error)) from None  # As the report names it.
    cursor.machine.tracked.discard(address)


HANDLERS: dict[str, Handler] = {"track": _track, "untrack": _untrack}
