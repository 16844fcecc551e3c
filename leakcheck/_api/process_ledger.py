"""A process's ledger of who holds what: its tables, its scopes, and its end at exit or fork."""

import atexit
import os
import sys
from _thread import get_ident
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from types import FrameType
from typing import Protocol

from leakcheck._analysis.findings import Error, Found
from leakcheck._analysis.kernel_check import unexplained_bytes_at_exit
from leakcheck._analysis.leak_kinds import VIEWED, VIEWED_MESSAGE, Choice, Verdict, classify
from leakcheck._analysis.views import find_views, select_views
from leakcheck._api.scope import Scope
from leakcheck._ledger.journal import CALLERS_VARIABLE, KERNEL_VARIABLE, join_run
from leakcheck._ledger.layout import BLOCK, REGISTRATION, SITE_LINE_SHIFT, TRACKED
from leakcheck._ledger.names import NAME_BITS, Names, frames_from, stack_of
from leakcheck._ledger.record_table import RecordTable
from leakcheck._ledger.stacks import DEFAULT_CALLERS, Stack
from leakcheck._report.report import print_report
from leakcheck._support.cpython import wait_for_other_threads
from leakcheck._support.locks import RLock
from leakcheck._support.opaque import Opaque

_MAX_SCOPES = (1 << (31 - NAME_BITS)) - 1


class _OpenCheck(Protocol):
    def note_leaks(self, verdicts: list[Verdict]) -> list[Verdict]:
        """Is told of what a scope leaked while the check was open. Returns those that it will publish itself."""

    def note_error(self, error: Error) -> None:
        """Is told of each error while the check is open."""


class _SiteOverride:
    __slots__ = ("_ledger", "_outer", "_site")

    def __init__(self, ledger: "Ledger", site: int) -> None:
        self._ledger = ledger
        self._site = site

    def __enter__(self) -> None:
        self._outer = self._ledger.override_site(self._site)

    def __exit__(self, *_: object) -> None:
        self._ledger.override_site(self._outer)


class Ledger(Opaque):
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._journal = join_run()
        self.under_command = self._journal is not None
        self.names = Names(self._journal, self._sites_in_use)
        self.tables: list[RecordTable] = []
        self.scopes: dict[int, Scope] = {}
        self.open_checks: list[_OpenCheck] = []
        # Objects that are about to be dropped, such as the value of a fixture that has ended. Their views are no fault.
        self.leaving: list[object] = []
        # Picks the frames that this process's reports show. The ledger keeps all, since a suppression may name any.
        self.shown_frames: Callable[[Stack], Stack] = tuple
        # Guards the settings that every table's header repeats, and error counts. No other lock is taken
        # under it. Reentrant, for signal handlers and finalizers.
        self.lock = RLock()
        self.process_scope = self.scopes[0] = Scope(self, 0)  # For what belongs to no runtime.
        self._scope_numbers = count()
        self._epoch = 0
        self._callers = int(os.environ.get(CALLERS_VARIABLE, DEFAULT_CALLERS)) if self._journal else 1
        self._site_overrides: dict[int, int] = {}
        self._snapshot_hooks: list[Callable[[int], None]] = []
        self._exit_hooks: list[Callable[[], None]] = []
        self._closed = False

    def _sites_in_use(self) -> list[int]:
        sites = []
        for table in self.tables:
            columns = table.columns()
            for kind in (BLOCK, REGISTRATION, TRACKED):
                sites += columns.column("site", columns.of_kind(kind))
        return sites

    def open_table(self, *, is_small: bool = False) -> RecordTable:
        table = RecordTable(self._journal, is_small=is_small)
        with self.lock:
            self.tables.append(table)
            self._update_headers()
        return table

    def open_scope(self) -> Scope:
        for _ in range(_MAX_SCOPES):
            scope = Scope(self, next(self._scope_numbers) % _MAX_SCOPES + 1, self._epoch)
            if self.scopes.setdefault(scope.number, scope) is scope:
                return scope
        raise RuntimeError(f"{_MAX_SCOPES:,} runtimes are open at once, which is the limit. Finalize some.")

    def _update_headers(self) -> None:
        for table in self.tables:
            table.header.epoch = self._epoch
            table.header.num_callers = (
                max(self._callers, DEFAULT_CALLERS) if self.open_checks else self._callers
            )
            table.header.sites_overridden = len(self._site_overrides)

    def next_epoch(self) -> int:
        """Starts a new epoch and returns it. Records made from now on carry this number or a later one."""
        with self.lock:
            self._epoch += 1
            self._update_headers()
            return self._epoch

    def site(self, frame: FrameType | None, depth: int) -> int:
        """Returns the number of the stack that starts at `frame`."""
        return self._site_overrides.get(get_ident()) or self.names.site(frames_from(frame, depth))

    def named_site(self, function: str, file: str = "", line: int = 0) -> int:
        return self.names.lasting_site(((function, file, line),))

    def stack(self, site: int) -> Stack:
        return stack_of(site, self.names.stacks)

    def shown(self, found: Found) -> Found:
        related = tuple((title, self.shown_frames(stack)) for title, stack in found.related)
        return found._replace(stack=self.shown_frames(found.stack), related=related)

    def overridden_site(self, function: str, file: str, line: int) -> _SiteOverride:
        """Returns a context in which `site` gives this one frame, on the calling thread."""
        return _SiteOverride(self, self.named_site(function, file) | (line << SITE_LINE_SHIFT))

    def override_site(self, site: int) -> int:
        """Makes `site` answer with this number on the calling thread, or stops that with 0. Returns the one before."""
        with self.lock:
            before = self._site_overrides.pop(get_ident(), 0)
            if site:
                self._site_overrides[get_ident()] = site
            for table in self.tables:
                table.header.sites_overridden = len(self._site_overrides)
        return before

    def publish(self, *entry: object) -> None:
        """Appends an entry to the journal, if this process runs under the `leakcheck` command."""
        if self._journal:
            self._journal.append(*entry)

    def on_snapshot(self, hook: Callable[[int], None]) -> None:
        """Run `hook` before each look at a running program, so that a writer can catch up.

        It is given the first epoch whose records will be looked at.
        """
        self._snapshot_hooks.append(hook)

    def catch_up(self, since: int) -> None:
        """Lets each writer record what it has not yet. Call it before a look at the running program."""
        for hook in list(self._snapshot_hooks):
            hook(since)

    def inspect(self, choice: Choice | None = None, since: int = 0) -> list[Verdict]:
        """Returns the leak kind of each outstanding record, and changes no record.

        If nothing that is chosen is older than the epoch `since`, saying so saves reading the other records.
        """
        return classify(self.tables, self.names.owners, choice, since)[1]

    def views(self, choice: Choice | None = None, since: int = 0) -> list[Verdict]:
        """Returns the freed blocks that views keep pinned."""
        return find_views(self.tables, choice, since, self.leaving)

    def judge(self, choice: Choice, since: int) -> list[Verdict]:
        """Returns what `inspect` and `views` would, and marks those records so that they are never reported again."""
        selection, verdicts = classify(self.tables, self.names.owners, choice, since)
        if verdicts := verdicts + self.views(choice, since):
            self.names.keep(*(verdict.site for verdict in verdicts))
            held_back = {id(each) for check in list(self.open_checks) for each in check.note_leaks(verdicts)}
            # In this order, a kill between the two counts a leak twice rather than never.
            self.publish_verdicts([verdict for verdict in verdicts if id(verdict) not in held_back])
            for columns, runs in (*selection.values(), *select_views(self.tables, choice, since)):
                columns.mark_judged(runs)
        return verdicts

    def publish_verdicts(self, verdicts: list[Verdict]) -> None:
        if leaks := [verdict[:-1] for verdict in verdicts if verdict.kind != VIEWED]:
            self.publish("leaks", leaks)
        for each in verdicts:
            if each.kind == VIEWED:
                self.publish(
                    "warning", VIEWED, VIEWED_MESSAGE, each.site, each.nbytes, each.blocks, each.holders
                )

    def tell_checks(self, error: Error) -> None:
        for check in list(self.open_checks):
            check.note_error(error)

    def at_exit(self, hook: Callable[[], None]) -> None:
        """Run `hook` before the ledger closes. The newest runs first."""
        self._exit_hooks.append(hook)

    def close(self) -> None:
        if self._closed or os.getpid() != self._pid:
            return
        self._closed = True
        while self._exit_hooks:
            try:
                self._exit_hooks.pop()()
            except Exception as error:
                self.process_scope.failure(f"A step at exit failed: {error!r}")
        for scope in list(self.scopes.values()):
            scope.judge()
            report = scope.close()
            if (report.warnings or not report.ok) and not self.under_command:
                print_report(report)
        if self.under_command and os.environ.get(KERNEL_VARIABLE) != "no":
            with suppress(OSError):
                self.publish("kernel", unexplained_bytes_at_exit(self.tables))
        self.publish("exit")

    def disown(self) -> None:
        """Cuts a forked child's copy of this ledger off from the parent's files."""
        self.lock = RLock()
        self._journal = None
        for table in self.tables:
            table.disown()


_ledgers: dict[str, Ledger] = {}
# These are never dropped, because their tables hold the handles that keep inherited memory alive.
_inherited: list[Ledger] = []


def current() -> Ledger:
    """Returns this process's ledger, which is made when it is first needed."""
    if ledger := _ledgers.get("current"):
        return ledger
    made = Ledger()
    ledger = _ledgers.setdefault("current", made)
    if ledger is not made:
        made.publish("exit")
    elif util := sys.modules.get("multiprocessing.util"):
        _close_with_multiprocessing(ledger)
        util.register_after_fork(ledger, _close_with_multiprocessing)
    return ledger


def _close_with_multiprocessing(ledger: Ledger) -> None:
    """Closes the ledger in a forked multiprocessing child, which leaves through os._exit and skips atexit."""
    import multiprocessing.util

    def close() -> None:
        # Finalizers run before the child waits for its threads, which may still be using their memory.
        wait_for_other_threads()
        ledger.close()

    is_child = multiprocessing.parent_process() is not None
    if is_child and ledger is _ledgers.get("current") and multiprocessing.get_start_method(True) != "spawn":
        multiprocessing.util.Finalize(None, close, exitpriority=-1000)


def _close_at_exit() -> None:
    if ledger := _ledgers.get("current"):
        ledger.close()


def _start_afresh_in_child() -> None:
    if ledger := _ledgers.pop("current", None):
        _inherited.append(ledger)
        ledger.disown()


# This is registered at import, so that it runs after the program's own exit handlers, which may free things.
atexit.register(_close_at_exit)
os.register_at_fork(after_in_child=_start_afresh_in_child)
