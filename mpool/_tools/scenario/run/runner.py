"""One file from start to end: checked here, and replayed in a child."""

import time
from functools import partial
from itertools import islice
from typing import NamedTuple

import btl
from leakcheck._spi import InputError
from mpool._tools.common.isolation import Beacon, Died, run_isolated, warm_up
from mpool._tools.common.terminal import ProgressBar
from mpool._tools.scenario.parse.lint import Outline
from mpool._tools.scenario.parse.parser import parse
from mpool._tools.scenario.parse.source import Mistake, lines_of
from mpool._tools.scenario.run.files import Found
from mpool._tools.scenario.run.player import replay
from mpool._tools.scenario.steps.backends import NO_BACKEND, choose_backend
from mpool._tools.scenario.steps.machine import Conditions
from mpool._tools.scenario.steps.outcome import Outcome


class Result(NamedTuple):
    file: Found
    outcome: Outcome
    seconds: float

    def explanation(self) -> str:
        """FILE:LINE, the step, and what went wrong with it."""
        line, path = self.outcome.line, self.file.path
        if not line:
            return f"{path}: {self.outcome.message}"
        try:
            step = " ".join(next(islice(lines_of(path), line - 1, None), "").partition("#")[0].split())
        except InputError:
            step = ""
        is_shown = step and self.outcome.verdict == "FAIL"
        return f"{path}:{line}: {f'{step}: ' * bool(is_shown)}{self.outcome.message}"


def prepare(backend: str, timeout: float) -> str:
    """Gets ready to replay, and returns the backend's real name."""
    warm_up()

    def choose() -> tuple[str, str]:
        try:
            return choose_backend(backend), ""
        except btl.UnavailableError as error:
            return "", str(error)

    if backend == NO_BACKEND:
        return backend
    answer = run_isolated(choose, Beacon.shared(), timeout)
    if isinstance(answer, Died):
        return backend  # The replay will say at which step.
    if answer[1]:
        raise InputError(f"--backend {backend}: {answer[1]}")
    return answer[0]


def died(death: Died, line: int) -> Outcome:
    where = "this step" if line else "the teardown after the last step"
    return Outcome("FAIL", f"{where} {death.how}", line, "crash")


def _outcome(file: Found, conditions: Conditions, timeout: float) -> Outcome:
    try:
        outline = Outline(parse(lines_of(file.path)))
    except Mistake as mistake:
        return Outcome("ERROR", str(mistake), mistake.line)
    except InputError as error:
        return Outcome("ERROR", str(error))
    beacon = Beacon.shared()
    work = partial(replay, file.path, parse(lines_of(file.path)), outline, conditions, beacon)
    with ProgressBar(file.title, enabled=not conditions.shows_steps) as bar:
        outcome = run_isolated(work, beacon, timeout, lambda: bar.show(beacon.steps, outline.steps))
    return died(outcome, beacon.line) if isinstance(outcome, Died) else outcome


def run_file(file: Found, conditions: Conditions, timeout: float) -> Result:
    started = time.monotonic()
    return Result(file, _outcome(file, conditions, timeout), time.monotonic() - started)
