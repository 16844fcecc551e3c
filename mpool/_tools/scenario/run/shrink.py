"""Making a failing case as small as it can be while it breaks the same rule."""

from collections.abc import Callable, Iterator

from mpool._tools.scenario.parse.lint import Outline
from mpool._tools.scenario.parse.parser import parse, unparse
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.run.explorer import Violation
from mpool._tools.scenario.steps.outcome import Outcome


def _simpler_lines(line: str) -> Iterator[str]:
    """With one option or device less, or with a fault that comes sooner."""
    words = line.split(" ")
    for index, word in enumerate(words):
        option, equals, value = word.partition("=")
        others = [""] if equals and option.lower() != "devices" else []
        if equals and option.lower() == "devices" and len(devices := value.split(",")) > 1:
            others = [f"{option}={','.join(each for each in devices if each != gone)}" for gone in devices]
        if option == "nth" and value.isdecimal():
            others += [f"nth={nth}" for nth in range(2, min(int(value), 10))]
        for other in others:
            yield " ".join(filter(None, [*words[:index], other, *words[index + 1 :]]))


def _candidates(lines: list[str]) -> Iterator[list[str]]:
    """The boldest first. Line 0 is `tolerate`, without which a leak that the steps make would pass for the fault."""
    steps = [unparse(step) for step in parse(lines[1:])]
    length = len(steps)
    while length := length // 2:
        for start in reversed(range(0, len(steps), length)):
            yield [lines[0], *(line for step in steps[:start] + steps[start + length :] for line in step)]
    for index, line in enumerate(lines):
        for simpler in _simpler_lines(line):
            yield [*lines[:index], simpler, *lines[index + 1 :]]
        # Taking a step out may take out a call, and then the fault has to come one call sooner.
        if line.startswith("fail ") and " nth=" in line:
            for simpler in _simpler_lines(line):
                for gone in range(index + 1, len(lines)):
                    yield [*lines[:index], simpler, *lines[index + 1 : gone], *lines[gone + 1 :]]


def shrink(violation: Violation, run: Callable[[list[str]], Outcome]) -> Violation:
    tried = set()
    while True:
        for lines in _candidates(violation.lines):
            if tuple(lines) in tried:
                continue
            tried.add(tuple(lines))
            try:
                if Outline(parse(lines)).implies_transport:
                    continue
            except Mistake:
                continue
            outcome = run(lines)
            if (outcome.verdict, outcome.rule) == ("FAIL", violation.outcome.rule):
                violation = Violation(lines, outcome)
                break
        else:
            return violation
