"""Running cases by the thousand, in children that are replaced before what stays stuck in them piles up."""

import gc
import mmap
import os
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import btl
from mpool._api.runtime import Runtime
from mpool._tools.common.isolation import Beacon, Child, Died, run_isolated
from mpool._tools.scenario.parse.parser import parse
from mpool._tools.scenario.run.cases import Cases, Order, faults_for
from mpool._tools.scenario.run.player import replay
from mpool._tools.scenario.run.runner import died
from mpool._tools.scenario.steps.backends import NO_BACKEND, is_users_own, name_of_backend
from mpool._tools.scenario.steps.machine import Conditions
from mpool._tools.scenario.steps.outcome import Outcome

_RUNS_PER_CHILD = 250
_MOST_CHILDREN = 8
_MAKING_CALLS = ("open", "register")


class Violation(NamedTuple):
    lines: list[str]
    outcome: Outcome


class _Tally(NamedTuple):
    runs: list[int]  # For each that passed, a hash of its fault and of the steps that really ran.
    violation: Violation | None


class _Batch(NamedTuple):
    orders: list[Order]
    child: Child[_Tally]
    running: mmap.mmap  # The case that the child is on and how many have passed, should it die.


def _keep_the_monitor_running() -> None:
    """Starting and stopping it would take half of every run. The runs made alone still do both."""
    bystander = btl.from_functions("bystander", id, id)
    runtime = Runtime([bystander], report=None, cache="auto", max_regions=None, max_bytes=None)
    runtime.pool().register(bytearray(1)).release()


class Explorer:
    def __init__(
        self, path: str, cases: Cases, conditions: Conditions, timeout: float, max_runs: int, seed: int
    ) -> None:
        self.cases, self.seed = cases, seed
        self.backends = {name_of_backend(step, conditions.backend) for step in cases.transports}
        self.is_sample = False
        self.expected_runs = self.runs = self.orders = 0
        self.distinct: set[int] = set()
        self._void_steps: dict[str, Order] = {}  # The key is the text of a fault.
        self._path, self._conditions, self._timeout, self._max_runs = path, conditions, timeout, max_runs

    def _replay(self, lines: list[str], beacon: Beacon) -> Outcome:
        gc.freeze()  # A leak check collects garbage, and need not look at what came before this run.
        return replay(self._path, parse(lines), self.cases.outline, self._conditions, beacon)

    def run_alone(self, lines: list[str], on_tick: Callable[[], object] = int) -> Outcome:
        beacon = Beacon.shared()
        outcome = run_isolated(partial(self._replay, lines, beacon), beacon, self._timeout, on_tick)
        return died(outcome, beacon.line) if isinstance(outcome, Died) else outcome

    def _run_orders(self, orders: Sequence[Order], beacon: Beacon, running: mmap.mmap) -> _Tally:
        """Each without a fault, and then with one at each call that it made."""

        def show_life() -> None:
            beacon.steps += 1

        # A user's transport may have global state, where a fault would leave a region for later runs to trip on.
        is_each_alone = any(map(is_users_own, self.backends))
        if not is_each_alone:
            _keep_the_monitor_running()
        runs: list[int] = []
        for index, order in enumerate(orders):
            faults, failed_anyway = deque([""]), 0
            while faults:
                fault = faults.popleft()
                void = self._void_steps.get(fault, ())
                if order[: len(void)] != void:
                    continue  # It would repeat the order that has these steps first.
                running.seek(0)
                running.write(pickle.dumps((index, fault, len(runs))))
                lines = self.cases.lines(order, fault)
                outcome = self.run_alone(lines, show_life) if is_each_alone else self._replay(lines, beacon)
                if outcome.verdict != "PASS":
                    return _Tally(runs, Violation(lines, outcome))
                if not fault:
                    failed_anyway, every = outcome.failed_calls, faults_for(outcome.calls)
                    if self.is_sample and len(every) >= self._max_runs:
                        every = random.Random(self.seed).sample(every, self._max_runs - 1)
                    faults += every
                ran = (line for number, line in enumerate(lines, 1) if number not in outcome.passed_over)
                has_struck = outcome.failed_calls > failed_anyway
                runs.append(hash(tuple(line for line in ran if line != fault or has_struck)))
        return _Tally(runs, None)

    def _start(self, orders: list[Order]) -> _Batch:
        beacon, running = Beacon.shared(), mmap.mmap(-1, 1 << 16)
        return _Batch(orders, Child(partial(self._run_orders, orders, beacon, running), beacon), running)

    def _finish(self, batch: _Batch, on_tick: Callable[[], object]) -> Violation | None:
        tally = batch.child.result(self._timeout, on_tick)
        if isinstance(tally, Died):
            index, fault, passed = pickle.loads(batch.running)
            self.runs += passed
            lines = self.cases.lines(batch.orders[index], fault)
            tally = _Tally([], Violation(lines, died(tally, batch.child.beacon.line)))
        self.orders += len(batch.orders)
        self.runs += len(tally.runs)
        self.distinct.update(tally.runs)
        return tally.violation

    def _find_void_steps(self, unfaulted: Outcome) -> None:
        """A fault in the set-up leaves some teardown steps with nothing to work on, wherever they stand."""

        def passed_over(fault: str, outcome: Outcome) -> set[str]:
            lines = self.cases.lines(self.cases.teardown, fault)
            return {lines[number - 1] for number in outcome.passed_over if number}

        calls = self.run_alone(self.cases.setup).calls
        making = {(target, call): count for (target, call), count in calls.items() if call in _MAKING_CALLS}
        for fault in faults_for(making):
            outcome = self.run_alone(self.cases.lines(self.cases.teardown, fault))
            void = passed_over(fault, outcome) - passed_over("", unfaulted)
            self._void_steps[fault] = tuple(step for step in self.cases.teardown if step in void)
            self.expected_runs -= self.cases.count_orders() - self.cases.count_orders(self._void_steps[fault])

    def _choose_orders(self, runs_per_order: int) -> Iterator[Order]:
        total = self.cases.count_orders()
        self.is_sample = total * runs_per_order > self._max_runs
        chosen = max(self._max_runs // runs_per_order, 1) if self.is_sample else total
        self.expected_runs = min(chosen * runs_per_order, self._max_runs)
        if self.is_sample:
            return islice(self.cases.sampled_orders(random.Random(self.seed)), chosen)
        return self.cases.every_order()

    def explore(self, on_tick: Callable[[], object]) -> Violation | None:
        """Stops at the first violation. Batches are judged in order, so the count of cores changes nothing."""
        lines = self.cases.lines(self.cases.teardown, "")
        if (first := self.run_alone(lines)).verdict != "PASS":
            return Violation(lines, first)
        runs_per_order = 1 + len(faults_for(first.calls))
        orders = self._choose_orders(runs_per_order)
        if not self.is_sample and self.cases.count_orders() > 1:
            self._find_void_steps(first)
        size = max(_RUNS_PER_CHILD // runs_per_order, 1)
        width = min(len(os.sched_getaffinity(0)), _MOST_CHILDREN)
        if self._conditions.backend != NO_BACKEND:
            size = width = 1  # A failed deregister keeps its pins, and a user's processes share one limit.
        batches: deque[_Batch] = deque()
        try:
            while True:
                while len(batches) < width and (some := list(islice(orders, size))):
                    batches.append(self._start(some))
                if not batches:
                    return None
                if violation := self._finish(batches[0], on_tick):
                    return violation
                batches.popleft().child.stop()
        finally:
            for batch in batches:
                batch.child.stop()
