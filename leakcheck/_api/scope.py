"""A scope: the part of the ledger that belongs to one runtime, and ends in one report."""

from itertools import count
from typing import NamedTuple, Protocol

from leakcheck._analysis.findings import Error, Findings, Found, group_errors
from leakcheck._analysis.leak_kinds import Choice, Verdict, as_findings
from leakcheck._ledger.names import NAME_BITS, Names
from leakcheck._ledger.stacks import Stack
from leakcheck._report.report import Report
from leakcheck._report.text import error_text
from leakcheck._support import procfs
from leakcheck._support.locks import RLock
from leakcheck._support.opaque import Opaque

_MAX_DISTINCT = 1000
_error_numbers = count(1)


class _CountedError(NamedTuple):
    """An error as the journal has it."""

    number: int
    kind: str
    message: str
    site: int
    repeats: int
    related: list[tuple[str, int]]


class _Ledger(Protocol):
    """What a scope needs of the ledger that it is part of."""

    names: Names
    lock: RLock
    scopes: dict[int, "Scope"]

    def stack(self, site: int) -> Stack: ...

    def shown(self, found: Found) -> Found: ...

    def publish(self, *entry: object) -> None: ...

    def judge(self, choice: Choice, since: int) -> list[Verdict]: ...

    def tell_checks(self, error: Error) -> None: ...


class Scope(Opaque):
    def __init__(self, ledger: _Ledger, number: int, first_epoch: int = 0) -> None:
        self.number = number
        self._first_epoch = first_epoch
        self._ledger = ledger
        self._verdicts: list[Verdict] = []
        self._errors: dict[tuple[str, str, int], _CountedError] = {}
        self._notes: dict[str, None] = {}

    def owner(self, name: str) -> int:
        """Returns the value for `Record.owner` of what this scope makes under `name`."""
        return (self.number << NAME_BITS) | self._ledger.names.owner(name)

    def error(
        self,
        kind: str,
        message: str,
        *,
        site: int,
        detail: str = "",
        allocated: int = 0,
        freed: int = 0,
        allocated_title: str = "Block was alloc'd at",
    ) -> str:
        """Record a misuse, and return its text. As in valgrind, the stack under `detail` needs no title."""
        stacks = ("Block was free'd at", freed), (allocated_title, allocated)
        related = [(title, at) for title, at in stacks if at]
        if detail := detail.strip():
            related[:1] = [(detail, freed or allocated)]
        entry = _CountedError(next(_error_numbers), kind, message, site, 0, related)
        self._count(entry)
        return error_text(self._ledger.shown(self._as_error(entry._replace(repeats=1))))

    def failure(self, text: str) -> None:
        """Record that a step of teardown failed."""
        self._count(_CountedError(next(_error_numbers), "teardown-failure", text, 0, 0, []))

    def _count(self, entry: _CountedError) -> None:
        key = entry.kind, entry.message, entry.site
        if key not in self._errors and len(self._errors) >= _MAX_DISTINCT:
            message = f"More than {_MAX_DISTINCT} different errors: further ones are counted, but not shown"
            entry = entry._replace(message=message, site=0, related=[])
            key = entry.kind, message, 0
        self._ledger.tell_checks(self._as_error(entry._replace(repeats=1)))
        with self._ledger.lock:
            entry = self._errors.get(key, entry)
            self._ledger.names.keep(entry.site, *(site for _, site in entry.related))
            self._errors[key] = entry = entry._replace(repeats=entry.repeats + 1)
            # The journal stays small however often an error repeats. The exact count follows at close.
            if entry.repeats <= 100 or entry.repeats.bit_count() == 1:
                self._ledger.publish("error", *entry)

    def _as_error(self, entry: _CountedError) -> Error:
        stack = self._ledger.stack
        related = tuple((title, stack(site)) for title, site in entry.related)
        return Error(entry.kind, entry.message, stack(entry.site), entry.repeats, related)

    def note(self, text: str) -> None:
        if text not in self._notes and len(self._notes) < _MAX_DISTINCT:
            self._notes[text] = None
            self._ledger.publish("note", text)

    def judge(self) -> None:
        """Counts as a leak every record of this scope that is outstanding now, and warns of its views."""
        choice = "owner", lambda owner: (owner >> NAME_BITS) == self.number
        self._verdicts += self._ledger.judge(choice, self._first_epoch)

    def findings(self) -> Findings:
        leaks, views = as_findings(self._verdicts, self._ledger.names.stacks)
        errors = [*map(self._as_error, list(self._errors.values())), *views]
        findings = Findings(procfs.this_process(), leaks, group_errors(errors), tuple(self._notes))
        return findings.map(self._ledger.shown)

    def close(self) -> Report:
        if self._ledger.scopes.get(self.number) is self:
            del self._ledger.scopes[self.number]
            for entry in list(self._errors.values()):
                self._ledger.publish("error", *entry)
        return Report(self.findings())
