"""A replay's state: its transports, its runtimes and its variables, and its own count of what is outstanding."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import btl
import leakcheck
from btl._spi import PAGE, Call
from leakcheck._spi import NAME_BITS, Error, Leak, current_ledger, group_leaks
from mpool._api.pool import Pool
from mpool._api.runtime import Runtime
from mpool._tools.common.isolation import Beacon
from mpool._tools.scenario.parse import transports
from mpool._tools.scenario.parse.language import Step
from mpool._tools.scenario.parse.lint import MAIN, Outline
from mpool._tools.scenario.parse.names import MAX_ENDED, Names
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Spot, transport_names
from mpool._tools.scenario.steps import backends
from mpool._tools.scenario.steps.outcome import Failure, Skip

MAX_CALLS = 1000


class Conditions(NamedTuple):
    """What the command line says about a replay."""

    backend: str = backends.NO_BACKEND
    settings: Mapping[str, Any] = {}  # They override the file's own `set` steps.
    measures_only: bool = False  # No expectation is checked.
    shows_steps: bool = False


class Absent(Mistake):
    """A variable or runtime is missing, since the step that makes it failed or never ran."""


class Session:
    """One runtime, and what the scenario has said of its report."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.outstanding = Counter[str]()  # Its "bytes" and "blocks".
        self.expected_errors = Counter[str]()
        self.expected_leaks: set[str] = set()
        self.last_stats: Mapping[str, int] = {}

    @property
    def report(self) -> leakcheck.Report | None:
        """The runtime's report, or None until a step or an exit handler has finalized it."""
        return self.runtime._state.report

    def errors(self) -> tuple[Error, ...]:
        """Returns every error so far, including any misuse that came after finalize."""
        return self.runtime._state.context.scope.findings().errors


class Variable:
    """What the replay knows of a handle. It never refers to the handle, so `drop` really loses that."""

    __slots__ = ("base", "is_live", "is_permanent", "kind", "memory", "pool", "ranges", "replaced", "session")

    def __init__(self, kind: str, ranges: list[tuple[int, int]], session: Session | None = None) -> None:
        self.kind = kind
        self.ranges = ranges  # Each an address and a size. Only a batch has several.
        self.session = session
        self.pool: Pool | None = None
        self.memory = "host"
        self.is_live = True
        self.is_permanent = False
        self.base: Variable | None = None  # The memory or block that a registration covers.
        # For each range that got new pages, the serial number that keys had reached by then.
        self.replaced: dict[tuple[int, int], int] = {}

    @property
    def address(self) -> int:
        return self.ranges[0][0]

    @property
    def nbytes(self) -> int:
        return self.ranges[0][1]

    def count(self, sign: int) -> None:
        self.is_live = sign > 0
        if self.session and not self.is_permanent and self.session.report is None:
            self.session.outstanding["bytes"] += sign * sum(nbytes for _, nbytes in self.ranges)
            self.session.outstanding["blocks"] += sign * len(self.ranges)


class Heard(NamedTuple):
    """A call that a transport got. `target` is a pool's name, or the transport's for a call of its own."""

    number: int
    target: str
    call: Call


class Machine:
    def __init__(self, path: str, outline: Outline, conditions: Conditions, beacon: Beacon) -> None:
        self.path, self.outline, self.conditions, self.beacon = path, outline, conditions, beacon
        self.transports: dict[str, btl.Simulated] = {}
        self.alignment = PAGE  # The largest of any device.
        self.settings: dict[str, Any] = {"checking": True}
        self.hints: dict[str, Any] | None = None
        self.has_started = False
        self.sessions: dict[str, Session] = {}
        self.unjudged: list[Session] = []
        self.variables = Names[Variable]()
        self.handles: dict[str, Any] = {}
        self.buffers: dict[str, Any] = {}  # For a mapping, the one buffer that its slices are taken from.
        self.tracked: set[int] = set()  # The address of each range that a `track` step named.
        self.expected_tracked: set[int] = set()
        self.reports: deque[leakcheck.Report] = deque(maxlen=100)  # Those that were not clean.
        self.failure_was_reported = False
        self.warnings: dict[str, None] = {}
        self.stats = Counter[str]()
        self.tolerates = conditions.measures_only
        # False once threads, callbacks or C tickets make the replay's own books an estimate.
        self.is_exact = True
        self.calls: deque[Heard] = deque(maxlen=MAX_CALLS)
        self.call_counts = Counter[tuple[str, str]]()
        self.planned_faults = Counter[tuple[str, str]]()  # The `fail` steps, by transport and call.
        self._call_numbers = count(1)
        self.passed_over: set[int] = set()
        self.hooks: dict[Callable[[str, str], None], int] = {}  # Each `during` step yet to run, and its line.
        self.threads: list[threading.Thread] = []
        self.hung: set[threading.Thread] = set()
        self.signals = Counter[str]()
        self.trouble: Exception | None = None  # The first error on another thread, or in a callback.

    def declare(self, step: Step) -> btl.Simulated:
        try:
            backend = backends.backend_of(step, self.conditions.backend, os.path.dirname(self.path) or ".")
        except btl.UnavailableError as error:
            # Only a transport that is installed, and cannot work on this machine, is a reason to skip.
            if step.options.get("backend", "auto") in ("auto", *transport_names()):
                raise Skip(str(error)) from None
            raise Mistake(str(error)) from None
        transport = self.transports[step.arguments[0]] = transports.declare(step, backend)
        transport.before_call = partial(self._hear, transport.name)
        self.alignment = max(self.alignment, step.options.get("alignment", 0))
        return transport

    def _hear(self, transport: str, call: Call) -> None:
        target = transport if call.device is None else f"{transport}:{call.device}"
        self.calls.append(Heard(next(self._call_numbers), target, call))
        self.call_counts[target, call.name] += 1
        for hook in list(self.hooks):
            hook(target, call.name)

    def last_call(self) -> int:
        return self.calls[-1].number if self.calls else 0

    def start(self, name: str, selection: str | None) -> None:
        chosen = list(self.transports)
        if selection is not None:
            listed = [] if selection.lower() == "none" else selection.removeprefix("^").split(",")
            chosen = [each for each in chosen if each not in listed] if selection.startswith("^") else listed
        self.has_started = True
        settings = {**self.settings, **self.conditions.settings}
        runtime = Runtime(
            [self.transports[each] for each in chosen], report=self._keep_report, hints=self.hints, **settings
        )
        self.sessions[name] = Session(runtime)
        self.unjudged.append(self.sessions[name])

    def _keep_report(self, report: leakcheck.Report) -> None:
        self.reports.append(report)
        self.failure_was_reported |= any(error.kind == "teardown-failure" for error in report.errors)

    def finalize(self, session: Session) -> None:
        self.note_stats(session)
        session.runtime.finalize()

    def note_stats(self, session: Session) -> None:
        if self.conditions.measures_only and not session.last_stats:
            session.last_stats = session.runtime.stats()
            self.stats.update(session.last_stats)

    def session(self, step: Step) -> Session:
        name = step.options.get("runtime", MAIN)
        if name not in self.sessions:
            raise Absent("there is no runtime, since its `init` failed or never ran")
        return self.sessions[name]

    def runtime(self, step: Step) -> Runtime:
        return self.session(step).runtime

    def pool(self, step: Step) -> Pool:
        return self.runtime(step).pool(step.options.get("pool"))

    def transport(self, target: str) -> tuple[btl.Simulated, str | None]:
        """Returns the transport that `target` names, and the device's name too if `target` is a pool."""
        name, _, device = target.partition(":")
        return self.transports[name], device or None

    def define(self, name: str, variable: Variable, handle: object) -> None:
        variable.count(+1)
        self.variables.define(name, variable)
        self.handles[name] = handle
        self.buffers.pop(name, None)

    def note_freed(self, address: int, nbytes: int, memory: str) -> None:
        for transport in self.transports.values():
            transport.note_freed(address, nbytes, memory=memory)

    def end(self, name: str) -> None:
        self.buffers.pop(name, None)
        if forgotten := self.variables.end(name):
            self.handles.pop(forgotten, None)

    def give_back(self, name: str) -> None:
        self.variable(name).count(-1)
        self.end(name)

    def drop(self, name: str) -> None:
        self.handle(name)  # This raises if it was dropped already.
        del self.handles[name]
        self.end(name)

    def variable(self, name: str) -> Variable:
        if name not in self.variables.values:
            raise Absent(
                f"{name} does not exist: the step that makes it failed or never ran, "
                f"or it ended more than {MAX_ENDED:,} variables ago"
            )
        return self.variables.values[name]

    def handle(self, name: str) -> Any:
        self.variable(name)
        if name not in self.handles:
            raise Absent(f"{name} was dropped, so nothing can use its handle")
        return self.handles[name]

    def span(self, spot: Spot, nbytes: int | None, *, before: int = 0, after: int = 0) -> tuple[int, int]:
        """Returns a place's address and size. Without `nbytes`, the range runs to the variable's end.

        It may start up to `before` bytes ahead of the variable, and end up to `after` bytes past it.
        """
        variable, offset = self.variable(spot.name), spot.offset
        nbytes = variable.nbytes - offset if nbytes is None else nbytes
        if offset < -before or nbytes < 0 or offset + nbytes > variable.nbytes + after:
            raise Mistake(
                f"bytes {offset:,} to {offset + max(nbytes, 0):,} are outside {spot.name}, which has "
                f"{variable.nbytes:,}. Make it larger, or the range smaller"
            )
        return variable.address + offset, nbytes

    def tracked_leaks(self) -> list[Leak]:
        """Tracked memory is in no runtime's report. Returns its leaks now, or as an `exit` judged them."""
        if not self.tracked:
            return []
        ledger = current_ledger()
        scope = ledger.process_scope
        outstanding = ledger.inspect(("owner", lambda owner: (owner >> NAME_BITS) == scope.number))
        return [*scope.findings().leaks, *group_leaks(each.leak(ledger.names.stacks) for each in outstanding)]

    def check_books(self) -> None:
        for transport in self.transports.values():
            if transport.violations:
                raise Failure(f"{transport.name} was misused: {transport.violations[0]}", "contract")
        if self.trouble:
            raise self.trouble

    def become_child(self) -> None:
        """After a fork, the parent's runtimes, threads and callbacks are the parent's to answer for."""
        for inherited in (self.unjudged, self.threads, self.hooks, self.reports):
            inherited.clear()
        self.tracked = set()
