"""A scope: the part of the ledger that belongs to one runtime, and ends in one report."""

from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from leakcheck import _procfs
from leakcheck._findings import Error, Findings, group_errors, group_leaks
from leakcheck._names import NAME_BITS
from leakcheck._opaque import Opaque
from leakcheck._report import Report

if TYPE_CHECKING:
    from leakcheck._ledger import Ledger
    from leakcheck._verdicts import Verdict

_MAX_CONTEXTS = 1000
_error_numbers = count(1)


class _Context(NamedTuple):
    """An error as the journal has it."""

    number: int
    kind: str
    message: str
    site: int
    repeats: int
    related: list[tuple[str, int]]


class Scope(Opaque):
    def __init__(self, ledger: "Ledger", number: int) -> None:
        self.number = number
        self._ledger = ledger
        self._verdicts: list[Verdict] = []
        self._contexts: dict[tuple[str, str, int], _Context] = {}
        self._notes: dict[str, None] = {}

    def owner(self, name: str) -> int:
        """The value for `Record.owner`."""
        return self.number << NAME_BITS | self._ledger.names.owner(name)

    def error(
        self,
        kind: str,
        message: str,
        *,
        site: int,
        address: int = 0,
        nbytes: int = 0,
        detail: str = "",
        allocated: int = 0,
        freed: int = 0,
        freed_title: str = "Block was free'd at",
        allocated_title: str = "Block was alloc'd at",
    ) -> str:
        """Record a misuse, and return its text. As in valgrind, the stack under `detail` needs no title."""
        from leakcheck._text import error_text

        related = [(title, at) for title, at in ((freed_title, freed), (allocated_title, allocated)) if at]
        if detail := detail.strip():
            related[:1] = [(detail, freed or allocated)]
        elif address:
            related.insert(0, (f"Address {address:#x}" + (f", {nbytes:,} bytes" if nbytes else ""), 0))
        context = _Context(next(_error_numbers), kind, message, site, 0, related)
        self._count(context)
        return error_text(self._as_error(context._replace(repeats=1)))

    def failure(self, text: str) -> None:
        """Record that a step of teardown failed."""
        self._count(_Context(next(_error_numbers), "teardown-failure", text, 0, 0, []))

    def _count(self, context: _Context) -> None:
        key = context.kind, context.message, context.site
        if key not in self._contexts and len(self._contexts) >= _MAX_CONTEXTS:
            message = f"More than {_MAX_CONTEXTS} different errors: further ones are counted, but not shown"
            context = context._replace(message=message, site=0, related=[])
            key = context.kind, message, 0
        with self._ledger.lock:
            context = self._contexts.get(key, context)
            self._contexts[key] = context = context._replace(repeats=context.repeats + 1)
            # The journal stays small however often an error repeats. The exact count follows at close.
            if context.repeats <= 100 or context.repeats.bit_count() == 1:
                self._ledger.publish("error", *context)

    def _as_error(self, context: _Context) -> Error:
        stack = self._ledger.stack
        related = tuple((title, stack(site)) for title, site in context.related)
        return Error(context.kind, context.message, stack(context.site), context.repeats, related)

    def note(self, text: str) -> None:
        if text not in self._notes and len(self._notes) < _MAX_CONTEXTS:
            self._notes[text] = None
            self._ledger.publish("note", text)

    def judge(self) -> None:
        """Whatever of this scope's is outstanding now is a leak."""
        self._verdicts += self._ledger.judge(("owner", lambda owner: owner >> NAME_BITS == self.number))

    def findings(self) -> Findings:
        return Findings(
            _procfs.this_process(),
            group_leaks(verdict.leak(self._ledger.names.stacks) for verdict in self._verdicts),
            group_errors(map(self._as_error, list(self._contexts.values()))),
            tuple(self._notes),
        )

    def close(self) -> Report:
        if self._ledger.scopes.get(self.number) is self:
            del self._ledger.scopes[self.number]
            for context in list(self._contexts.values()):
                self._ledger.publish("error", *context)
        return Report(self.findings())
