"""Loops, threads, forks, and steps that run inside a transport's calls."""

import math
import threading
import time
from collections.abc import Callable
from itertools import count

import leakcheck
from mpool._state.waits import poller
from mpool._tools.common.isolation import Died, run_isolated
from mpool._tools.scenario.parse.language import MAX_THREADS, Step
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.steps import invariants
from mpool._tools.scenario.steps.cursor import Cursor
from mpool._tools.scenario.steps.machine import Machine
from mpool._tools.scenario.steps.outcome import Failure

_POLL_SECONDS = 0.0005


class LoopEnded(Exception):
    """Leaves a `repeat`, because a step raised an error that its `until=` names."""


class Escape(Exception):
    """Carries an error out of a callback's steps, and into the code that called it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def do_repeat(cursor: Cursor, step: Step, repeats: int, _: object, counter: str | None) -> None:
    inner = cursor.branch()
    inner.until = step.options.get("until", cursor.until)
    try:
        for index in range(repeats if step.body else 0):
            if counter:
                inner.counters[counter] = index
            inner.play(step.body)
    except LoopEnded:
        if "until" not in step.options:
            raise


def _aside(cursor: Cursor, step: Step) -> Callable[..., None]:
    """The step's body, for another thread or the library to call. What goes wrong in it stops the main thread."""
    machine, counters = cursor.machine, dict(cursor.counters)
    machine.is_exact = False

    def play(*_: object, **more_counters: int) -> None:
        inner = type(cursor)(machine, {**counters, **more_counters})
        try:
            inner.play(step.body)
        except Escape as escape:
            raise escape.error from None
        except Exception as error:
            machine.trouble = machine.trouble or error

    return play


def do_thread(cursor: Cursor, step: Step, copies: int | None, _: object, counter: str | None) -> None:
    machine = cursor.machine
    machine.threads[:] = [thread for thread in machine.threads if thread.is_alive() or thread.ident is None]
    if len(machine.threads) + (copies or 1) > MAX_THREADS:
        raise Mistake(f"more than the limit of {MAX_THREADS} threads would run at once. Add a `join`")
    for index in range(copies or 1):
        thread = threading.Thread(
            target=_aside(cursor, step), kwargs={counter: index} if counter else {}, daemon=True
        )
        thread.start()
        machine.threads.append(thread)


def wait_until(machine: Machine, is_over: Callable[[], object], timeout: float = math.inf) -> None:
    deadline = time.monotonic() + timeout
    while not is_over() and time.monotonic() < deadline:
        machine.check_books()
        time.sleep(_POLL_SECONDS)


def join(machine: Machine) -> None:
    wait_until(
        machine, lambda: all(thread in machine.hung or not thread.is_alive() for thread in machine.threads[:])
    )
    machine.check_books()


def do_join(cursor: Cursor, step: Step) -> None:
    join(cursor.machine)


def conclude(cursor: Cursor) -> None:
    """Does what a file leaves out: `join`, `finalize`, and the judging of all that it did not expect."""
    machine = cursor.machine
    join(machine)
    machine.beacon.line = 0
    for name, session in reversed(list(machine.sessions.items())):
        if session in machine.unjudged and session.report is None:
            cursor.play([Step(0, "finalize", (), {"runtime": name})])
    invariants.judge_finished_runtimes(machine)
    invariants.judge_transports(machine)
    if machine.tracked - machine.expected_tracked and not machine.tolerates:
        invariants.refuse_leaks(machine.tracked_leaks())
    # Exploring makes many replays in one process, and a later one may get the same addresses.
    while machine.tracked:
        leakcheck.untrack(machine.tracked.pop())
    for line in () if machine.tolerates else machine.hooks.values():
        raise Failure("this call never came, so the steps inside never ran", line=line)


def do_fork(cursor: Cursor, step: Step) -> None:
    def in_child() -> tuple[str, str, int] | None:
        cursor.machine.become_child()
        inner = cursor.branch()
        try:
            inner.play(step.body)
            conclude(inner)
        except (Failure, Mistake) as error:
            return str(error), getattr(error, "rule", ""), error.line
        return None

    trouble = run_isolated(in_child, cursor.machine.beacon, math.inf)
    if isinstance(trouble, Died):
        raise Failure(f"the forked child {trouble.how}", "crash", cursor.machine.beacon.line)
    if trouble:
        message, rule, line = trouble
        raise Failure(f"in the forked child: {message}", rule, line) if rule else Mistake(message, line)


def do_during(cursor: Cursor, step: Step, target: str, call: str) -> None:
    machine, play, seen = cursor.machine, _aside(cursor, step), count(1)
    target = target.partition(":")[0] if call == "open" else target

    def hook(*heard: str) -> None:
        if heard == (target, call) and next(seen) == step.options.get("nth", 1):
            del machine.hooks[hook]
            play()

    machine.hooks[hook] = step.line


def do_on_close(cursor: Cursor, step: Step, transport: str) -> None:
    cursor.machine.transports[transport].on_close(_aside(cursor, step))


def do_on_deregister(cursor: Cursor, step: Step) -> None:
    cursor.machine.pool(step).on_deregister(_aside(cursor, step))


def do_signal(cursor: Cursor, step: Step, event: str) -> None:
    cursor.machine.signals[event] += 1
    poller().poll()  # A release that waited for this ends here, and not at some later step.


def do_wait(cursor: Cursor, step: Step, event: str) -> None:
    wait_until(cursor.machine, lambda: cursor.machine.signals[event])


def do_sleep(cursor: Cursor, step: Step, seconds: float) -> None:
    time.sleep(seconds)


def do_hang(cursor: Cursor, step: Step) -> None:
    cursor.machine.hung.add(threading.current_thread())
    threading.Event().wait()


def do_interrupt(cursor: Cursor, step: Step) -> None:
    raise Escape(KeyboardInterrupt())


def do_raise(cursor: Cursor, step: Step) -> None:
    raise Escape(RuntimeError(f"raised on line {step.line}"))
