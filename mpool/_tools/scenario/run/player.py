"""Playing steps, one at a time, and judging what is left at the end."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from leakcheck._spi import Findings, current_ledger, findings_of
from mpool._tools.common.isolation import Beacon
from mpool._tools.scenario.parse import transports
from mpool._tools.scenario.parse.language import FORMS, Step
from mpool._tools.scenario.parse.lint import Outline, is_whole
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import RAISED_ERRORS, Name, Place
from mpool._tools.scenario.run import step_view
from mpool._tools.scenario.steps import (
    block_steps,
    cache_steps,
    control_steps,
    expectations,
    invariants,
    memory_steps,
    runtime_steps,
    transfers,
)
from mpool._tools.scenario.steps.control_steps import Escape, LoopEnded
from mpool._tools.scenario.steps.cursor import Cursor
from mpool._tools.scenario.steps.machine import Absent, Conditions, Machine
from mpool._tools.scenario.steps.outcome import Failure, Outcome, Raised, Skip


def _handlers_in(*modules: ModuleType) -> dict[str, Callable[..., None]]:
    steps = {"do_" + name.replace("-", "_").replace(" ", "_"): name for name in FORMS}
    return {steps[name]: vars(module)[name] for module in modules for name in vars(module) if name in steps}


# These work on the machine alone, and the others on the cursor of their thread.
_ON_THE_MACHINE = _handlers_in(runtime_steps, block_steps, memory_steps, cache_steps, transfers)
HANDLERS = _ON_THE_MACHINE | _handlers_in(control_steps, expectations)

_EXPECTABLE = tuple(RAISED_ERRORS.values())
_MAX_KEPT = 1000  # The most warnings, and the most passed-over lines, that an outcome keeps.
# The leak checker looks for holders from `__main__` first, so with the handles there it finds them at once.
_HOLDER = "variables"


class Player(Cursor):
    """Runs the steps of one thread, or of one step's body."""

    def play(self, steps: Iterable[Step]) -> None:
        for step in steps:
            self._play(step)
        self._demand_explanation()

    def _play(self, step: Step) -> None:
        machine, is_expectation = self.machine, step.is_expectation
        machine.beacon.steps += 1
        if is_expectation and machine.conditions.measures_only:
            return
        if step.name not in ("expect error", "expect calls"):
            self._demand_explanation()
        if not machine.has_started and FORMS[step.name].needs_runtime:
            self.branch().play([Step(step.line, "init", (), {})])
        machine.beacon.line = step.line
        arguments = [
            each.resolve(self.counters) if type(each) in (Name, Place) else each for each in step.arguments
        ]
        try:
            with current_ledger().overridden_site(step.name, machine.path, step.line):
                if is_expectation:
                    HANDLERS[step.name](self, step, *arguments)
                else:
                    self._act(step, arguments)
            machine.check_books()
        except (Escape, LoopEnded, Skip):
            raise
        except (Failure, Mistake) as error:
            error.line = error.line or step.line
            raise
        except _EXPECTABLE as error:
            raise Failure(f"{Raised.of(error).names[0]}: {error}", "error", step.line) from None
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = f"{type(error).__name__}: {error} (in {place.name}, {place.filename}:{place.lineno})"
            raise Failure(message, type(error).__name__, step.line) from None

    def _act(self, step: Step, arguments: list[Any]) -> None:
        machine = self.machine
        self.last, self.raised, self.calls_from = step, None, machine.last_call()
        ending = None  # The variable that a plain `free` or `release` ends, after `tolerate`.
        try:
            if machine.tolerates and step.name in ("free", "release") and is_whole(step) and not step.options:
                ending = machine.variable(arguments[0].name if step.name == "free" else arguments[0])
            was_live = ending is not None and ending.is_live
            HANDLERS[step.name](machine if step.name in _ON_THE_MACHINE else self, step, *arguments)
        except _EXPECTABLE as error:
            self.raised = Raised.of(error)
        except Absent:
            if machine.tolerates:
                if len(machine.passed_over) < _MAX_KEPT:
                    machine.passed_over.add(step.line)
                return
            raise
        self.calls_to, self.is_explained = machine.last_call(), self.raised is None
        if machine.conditions.shows_steps:
            step_view.show(self, step)
        if self.raised and self.until.intersection(self.raised.names):
            raise LoopEnded
        if machine.tolerates:
            machine.check_books()
            if self.raised:
                self.is_explained = invariants.is_explained(machine, step, self.raised)
                machine.stats["refusals"] += "limit" in self.raised.names
            if machine.is_exact and not machine.conditions.measures_only:
                if ending:
                    invariants.check_ending(step, ending, was_live, self.raised)
                elif not self.raised:
                    invariants.check_state(machine, step)

    def _demand_explanation(self) -> None:
        if not self.is_explained and self.raised and self.last:
            name = self.raised.names[0]
            raise Failure(f"unexpected {name}: {self.raised.message}", name, self.last.line)


def _variable_in(holder: str) -> str:
    return holder.removeprefix(f"__main__.{_HOLDER}['").removesuffix("']")


def _with_the_files_names(findings: Findings) -> Findings:
    leaks = (leak._replace(holders=tuple(map(_variable_in, leak.holders))) for leak in findings.leaks)
    return findings._replace(leaks=tuple(leaks))


def replay(
    path: str, steps: Iterable[Step], outline: Outline, conditions: Conditions, beacon: Beacon
) -> Outcome:
    """Call it in a child process. After a failure, it leaves everything as it stands."""
    machine = Machine(path, outline, conditions, beacon)
    player = Player(machine, {})
    player.is_outermost = True
    setattr(sys.modules["__main__"], _HOLDER, machine.handles)

    def keep_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        if len(machine.warnings) < _MAX_KEPT:
            machine.warnings[str(message)] = None

    outcome = Outcome("PASS")
    with warnings.catch_warnings(action="always", category=RuntimeWarning):
        warnings.showwarning = keep_warning
        try:
            if outline.implies_transport:
                machine.declare(transports.IMPLIED)
            player.play(steps)
            if not machine.has_started:
                player.play([Step(0, "init", (), {})])
            control_steps.conclude(player)
        except Skip as reason:
            outcome = Outcome("SKIP", str(reason))
        except Mistake as mistake:
            outcome = Outcome("ERROR", str(mistake), mistake.line)
        except Failure as failure:
            outcome = Outcome("FAIL", str(failure), failure.line, failure.rule)
    return outcome._replace(
        reports=tuple(_with_the_files_names(findings_of(report)) for report in machine.reports),
        warnings=tuple(machine.warnings),
        stats=dict(machine.stats),
        calls=dict(machine.call_counts),
        failed_calls=sum(transport.failures.total() for transport in machine.transports.values()),
        passed_over=frozenset(machine.passed_over),
    )
