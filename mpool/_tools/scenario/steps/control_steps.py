"""Loops, threads, forks, and steps that run inside a transport's calls."""

import math
import threading
import time
from collections.abc import Callable
from itertools import count

from mpool._state.waits import poller
from mpool._tools.common.isolation import Died, run_isolated
from mpool._tools.scenario.parse.language import MAX_THREADS, Step
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.steps.cursor import Cursor, Handler
from mpool._tools.scenario.steps.machine import Machine
from mpool._tools.scenario.steps.outcome import Failure

_POLL_SECONDS = 0.0005


class LoopEnded(Exception):
    """Leaves a `repeat`, because a step raised an error that its `until=` names."""


class Escape(Exception):
    """Carries an error out of a callback's steps, and into the code that called it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _repeat(cursor: Cursor, step: Step) -> None:
    repeats, _, counter = step.arguments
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


def _thread(cursor: Cursor, step: Step) -> None:
    machine, (copies, _, counter) = cursor.machine, step.arguments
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


def _fork(cursor: Cursor, step: Step) -> None:
    def in_child() -> tuple[str, str, int] | None:
        cursor.machine.become_child()
        inner = cursor.branch()
        inner.until = frozenset()
        try:
            inner.play(step.body)
            inner.conclude()
        except (Failure, Mistake) as error:
            return str(error), getattr(error, "rule", ""), error.line
        return None

    trouble = run_isolated(in_child, cursor.machine.beacon, math.inf)
    if isinstance(trouble, Died):
        raise Failure(f"the forked child {trouble.how}", "crash", cursor.machine.beacon.line)
    if trouble:
        message, rule, line = trouble
        raise Failure(f"in the forked child: {message}", rule, line) if rule else Mistake(message, line)


def _during(cursor: Cursor, step: Step) -> None:
    machine, play, seen = cursor.machine, _aside(cursor, step), count(1)
    target, call = step.arguments
    target = target.partition(":")[0] if call == "open" else target

    def hook(*heard: str) -> None:
        if heard == (target, call) and next(seen) == step.options.get("nth", 1):
            machine.hooks.remove(hook)
            del machine.hooks_to_come[hook]
            play()

    machine.hooks_to_come[hook] = step.line
    machine.hooks.append(hook)


def _on_close(cursor: Cursor, step: Step) -> None:
    cursor.machine.transports[step.arguments[0]].on_close(_aside(cursor, step))


def _on_deregister(cursor: Cursor, step: Step) -> None:
    cursor.machine.pool(step).on_deregister(_aside(cursor, step))


def _signal(cursor: Cursor, step: Step) -> None:
    cursor.machine.signals[step.arguments[0]] += 1
    poller().poll()  # A release that waited for this ends here, and not at some later step.


def _wait(cursor: Cursor, step: Step) -> None:
    wait_until(cursor.machine, lambda: cursor.machine.signals[step.arguments[0]])


def _hang(cursor: Cursor, step: Step) -> None:
    cursor.machine.hung.add(threading.current_thread())
    threading.Event().wait()


def _escape(cursor: Cursor, step: Step) -> None:
    raise Escape(
        KeyboardInterrupt() if step.name == "interrupt" else RuntimeError(f"raised on line {step.line}")
    )


HANDLERS: dict[str, Handler] = {
    "repeat": _repeat,
    "thread": _thread,
    "join": lambda cursor, step: join(cursor.machine),
    "fork": _fork,
    "during": _during,
    "on-close": _on_close,
    "on-deregister": _on_deregister,
    "signal": _signal,
    "wait": _wait,
    "sleep": lambda cursor, step: time.sleep(step.arguments[0]),
    "hang": _hang,
    "interrupt": _escape,
    "raise": _escape,
}
