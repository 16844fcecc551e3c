"""The cases that exploring makes of a scenario: an order of its teardown steps, and at most one fault."""

import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from mpool._tools.scenario.parse.language import CALLBACKS, Step
from mpool._tools.scenario.parse.lint import Outline
from mpool._tools.scenario.parse.parser import parse, text_of, unparse
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Name, Place

MAX_STEPS = 1000

_ENDINGS = ("free", "release", "unpin", "drop", "unmap", "destroy")
TEARDOWN = (*_ENDINGS, "unload", "close-module", "finalize", "flush", "trim", "progress")
# These may race with teardown, and so are moved with it unless a later step needs what they make.
_RACERS = ("alloc", "register", "send", "load", "reserve", "invalidate")
_UNREPEATABLE = ("thread", "fork", "exit", "hang", "wait", *CALLBACKS)

Order = tuple[str, ...]


def _without_expectations(steps: Sequence[Step]) -> tuple[Step, ...]:
    for step in steps:
        if step.name in _UNREPEATABLE:
            raise Mistake(
                f"`{step.name}` cannot be explored, since explore decides the order of steps. Remove it",
                step.line,
            )
    kept = (step for step in steps if not step.is_expectation and step.name != "tolerate")
    return tuple(step._replace(body=_without_expectations(step.body)) for step in kept)


def _names(step: Step) -> list[str]:
    targets = (each.name if isinstance(each, Place) else each for each in step.arguments)
    return [target.base for target in targets if isinstance(target, Name)]


def _is_movable(step: Step, later: Sequence[Step]) -> bool:
    if step.name in ("alloc", "register"):
        return not any(_names(step)[0] in _names(other) for other in later)
    return step.name in TEARDOWN or step.name in _RACERS


class Cases:
    """The teardown is the run of movable steps that ends the file. What comes before it stays as it is."""

    def __init__(self, steps: Sequence[Step], outline: Outline) -> None:
        steps = _without_expectations(steps)
        start = len(steps)
        while start and _is_movable(steps[start - 1], steps[start:]):
            start -= 1
        while start < len(steps) and steps[start].name not in TEARDOWN:
            start += 1
        self.setup = ["tolerate", *["transport sim devices=0:1"] * outline.implies_transport]
        self.setup += [line for step in steps[:start] for line in unparse(step)]
        self.teardown: Order = tuple(map(text_of, steps[start:]))
        if not any(step.name == "finalize" or "runtime" in step.options for step in steps):
            self.teardown += ("finalize",)
        self.outline = Outline(parse(self.lines(self.teardown, "")))
        self.transports = [step for step in parse(self.setup) if step.name == "transport"]

    def count_orders(self, without: Order = ()) -> int:
        """Counts the distinct orders of the teardown. Swapping two steps with the same text makes no new order."""
        repeats = Counter(step for step in self.teardown if step not in without)
        return math.factorial(repeats.total()) // math.prod(map(math.factorial, repeats.values()))

    def every_order(self) -> Iterator[Order]:
        def orders(left: Order) -> Iterator[Order]:
            if not left:
                yield ()
            for first in dict.fromkeys(left):
                index = left.index(first)
                yield from ((first, *rest) for rest in orders(left[:index] + left[index + 1 :]))

        return orders(self.teardown)

    def sampled_orders(self, rng: random.Random) -> Iterator[Order]:
        """Yields the file's own order, and then others at random, none of them twice."""
        order, seen, total = self.teardown, set[Order](), self.count_orders()
        while len(seen) < total:
            if order not in seen:
                seen.add(order)
                yield order
            order = tuple(rng.sample(self.teardown, len(order)))

    def lines(self, order: Order, fault: str) -> list[str]:
        lines = [*self.setup, *order]
        if fault:
            transport = fault.split()[1].partition(":")[0]
            lines.insert(1 + [line.split()[:2] for line in lines].index(["transport", transport]), fault)
        return lines


def faults_for(calls: Mapping[tuple[str, str], int]) -> list[str]:
    """A `fail` step for each call that a run without faults made. A register can also find its device full."""
    return [
        f"fail {target} {call} {errno}" + f" nth={nth}" * (nth > 1)
        for (target, call), count in calls.items()
        if call != "unload"
        for nth in range(1, count + 1)
        for errno in (("EIO", "ENOMEM") if call == "register" else ("EIO",))
    ]
