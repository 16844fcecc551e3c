"""Where one thread of a replay stands: its loop counters, and what its last step did."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import btl
from mpool._base.errors import (
    FinalizedError,
    InvalidFreeError,
    InvalidReleaseError,
    LimitError,
    MpoolError,
    RegistrationError,
    TransportGoneError,
    UnknownNameError,
)
from mpool._tools.scenario.parse.language import Step
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Name, Place
from mpool._tools.scenario.steps.machine import Heard, Machine, Variable


class StaleError(Exception):
    """A key reaches pages that are no longer the program's."""


# The most specific first.
_ERROR_NAMES: Mapping[type[BaseException], str] = {
    InvalidFreeError: "invalid-free",
    InvalidReleaseError: "invalid-release",
    LimitError: "limit",
    RegistrationError: "registration",
    TransportGoneError: "transport-gone",
    FinalizedError: "finalized",
    UnknownNameError: "unknown-name",
    MpoolError: "mpool",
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


class Cursor(ABC):
    """What a step works with. The player, a layer above, supplies the methods that run other steps."""

    until: frozenset[str] = frozenset()  # The errors that end the `repeat` around it.
    is_outermost = False

    def __init__(self, machine: Machine, counters: Mapping[str, int]) -> None:
        self.machine = machine
        self.counters = dict(counters)
        self.last: Step | None = None
        self.raised: Raised | None = None
        self.is_explained = True  # Whether `raised` has been expected.
        self.calls_from = self.calls_to = 0

    @abstractmethod
    def play(self, steps: Iterable[Step]) -> None:
        """Runs these steps in order, and raises `Failure` at the first that goes wrong."""

    @abstractmethod
    def judge_finished_runtimes(self) -> None:
        """Checks the report of each runtime that has finalized since the last call."""

    @abstractmethod
    def conclude(self) -> None:
        """Does what a file leaves out: `join`, `finalize`, and the judging of all that it did not expect."""

    def branch(self) -> "Cursor":
        """Makes a cursor for the body of a step, with a copy of the loop counters."""
        return type(self)(self.machine, self.counters)

    def calls(self, *, own: bool = False) -> list[Heard]:
        """Returns the calls that transports got during the last step. With `own`, only those of this thread."""
        heard = [each for each in list(self.machine.calls) if self.calls_from < each.number <= self.calls_to]
        return [each for each in heard if each.call.thread == threading.get_ident()] if own else heard

    def name(self, target: Name | Place) -> str:
        return (target.name if isinstance(target, Place) else target).resolve(self.counters)

    def variable(self, target: Name | Place) -> Variable:
        return self.machine.variable(self.name(target))

    def span(self, place: Place, nbytes: int | None, *, before: int = 0, after: int = 0) -> tuple[int, int]:
        """Returns a place's address and size. Without `nbytes`, the range runs to the variable's end.

        It may start up to `before` bytes ahead of the variable, and end up to `after` bytes past it.
        """
        variable, offset = self.variable(place), place.resolve(self.counters)
        nbytes = variable.nbytes - offset if nbytes is None else nbytes
        if offset < -before or nbytes < 0 or offset + nbytes > variable.nbytes + after:
            raise Mistake(
                f"bytes {offset:,} to {offset + max(nbytes, 0):,} are outside {self.name(place)}, which has "
                f"{variable.nbytes:,}. Make it larger, or the range smaller"
            )
        return variable.address + offset, nbytes


Handler = Callable[[Cursor, Step], None]
