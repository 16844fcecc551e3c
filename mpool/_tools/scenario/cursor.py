"""Where one thread of a replay stands: its loop counters, and what its last step did."""

import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import btl
import mpool
from mpool._tools.scenario.language import Step
from mpool._tools.scenario.machine import Heard, Machine, Variable
from mpool._tools.scenario.source import Mistake
from mpool._tools.scenario.values import Name, Place

if TYPE_CHECKING:
    from mpool._tools.scenario.player import Player

Handler = Callable[["Player", Step], None]


class StaleError(Exception):
    """A key reaches pages that are no longer the program's."""


# The most specific first.
_ERROR_NAMES: Mapping[type[BaseException], str] = {
    mpool.InvalidFreeError: "invalid-free",
    mpool.InvalidReleaseError: "invalid-release",
    mpool.LimitError: "limit",
    mpool.RegistrationError: "registration",
    mpool.TransportGoneError: "transport-gone",
    mpool.FinalizedError: "finalized",
    mpool.UnknownNameError: "unknown-name",
    mpool.MpoolError: "mpool",
    btl.UnavailableError: "unavailable",
    ValueError: "value",
    StaleError: "stale",
    KeyboardInterrupt: "interrupted",
}
EXPECTABLE = tuple(_ERROR_NAMES)


class Raised(NamedTuple):
    """An error without its traceback, whose frames would keep lost handles reachable."""

    names: tuple[str, ...]
    message: str
    status: int | None

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        names = tuple(name for kind, name in _ERROR_NAMES.items() if isinstance(error, kind))
        return cls(names, str(error), getattr(error, "status", None))


class Cursor:
    def __init__(self, machine: Machine, counters: Mapping[str, int]) -> None:
        self.machine = machine
        self.counters = dict(counters)
        self.last: Step | None = None
        self.raised: Raised | None = None
        self.is_explained = True  # Whether `raised` has been expected.
        self.calls_from = self.calls_to = 0

    def calls(self, *, own: bool = False) -> list[Heard]:
        """Those made during the last step: on any thread, or on this one."""
        heard = [each for each in list(self.machine.calls) if self.calls_from < each.number <= self.calls_to]
        return [each for each in heard if each.call.thread == threading.get_ident()] if own else heard

    def name(self, target: Name | Place) -> str:
        return (target.name if isinstance(target, Place) else target).resolve(self.counters)

    def variable(self, target: Name | Place) -> Variable:
        return self.machine.variable(self.name(target))

    def span(self, place: Place, nbytes: int | None, *, before: int = 0, after: int = 0) -> tuple[int, int]:
        """An address and a size, which runs to the variable's end by default. It may stray so far outside."""
        variable, offset = self.variable(place), place.resolve(self.counters)
        nbytes = variable.nbytes - offset if nbytes is None else nbytes
        if offset < -before or nbytes < 0 or offset + nbytes > variable.nbytes + after:
            raise Mistake(
                f"bytes {offset:,} to {offset + max(nbytes, 0):,} are outside {self.name(place)}, which has "
                f"{variable.nbytes:,}. Make it larger, or the range smaller"
            )
        return variable.address + offset, nbytes
