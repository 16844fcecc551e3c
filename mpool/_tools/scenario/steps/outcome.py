"""How a step or a replay ends."""

from collections.abc import Mapping
from typing import NamedTuple

from leakcheck._spi import Findings
from mpool._tools.scenario.parse.values import RAISED_ERRORS


class Failure(Exception):
    """An expectation or an invariant does not hold. `rule` says which, in words that shrinking keeps."""

    def __init__(self, message: str, rule: str = "expectation", line: int = 0) -> None:
        super().__init__(message)
        self.rule = rule
        self.line = line


class Skip(Exception):
    """This machine lacks what the file requires."""


class Raised(NamedTuple):
    """An error without its traceback, whose frames would keep lost handles reachable."""

    names: tuple[str, ...]
    message: str
    status: int | None

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        names = tuple(name for name, kind in RAISED_ERRORS.items() if isinstance(error, kind))
        return cls(names, str(error), getattr(error, "status", None))


class Outcome(NamedTuple):
    verdict: str  # PASS, SKIP, FAIL, or ERROR for a malformed file.
    message: str = ""
    line: int = 0
    rule: str = ""
    reports: tuple[Findings, ...] = ()
    warnings: tuple[str, ...] = ()
    stats: Mapping[str, int] = {}  # Summed over its runtimes, each just before it finalized.
    calls: Mapping[tuple[str, str], int] = {}  # How many the transports got, by target and name.
    failed_calls: int = 0
    passed_over: frozenset[int] = frozenset()  # After `tolerate`: the lines whose variable was never made.
