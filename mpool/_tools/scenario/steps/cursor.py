"""Where one thread of a replay stands: its loop counters, and what its last step did."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from mpool._tools.scenario.parse.language import Step
from mpool._tools.scenario.steps.machine import Heard, Machine
from mpool._tools.scenario.steps.outcome import Raised


class Cursor(ABC):
    """What control steps and expectations work with. The player, a layer above, supplies `play`."""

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

    def branch(self) -> "Cursor":
        """Makes a cursor for the body of a step, with a copy of the loop counters."""
        return type(self)(self.machine, self.counters)

    def calls(self, *, own: bool = False) -> list[Heard]:
        """Returns the calls that transports got during the last step. With `own`, only those of this thread."""
        heard = [each for each in list(self.machine.calls) if self.calls_from < each.number <= self.calls_to]
        return [each for each in heard if each.call.thread == threading.get_ident()] if own else heard
