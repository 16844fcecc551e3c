"""Loops, threads, forks, and steps that run inside a transport's calls."""

import math
import threading
import time
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

from mpool._tools.scenario.cursor import Handler
from mpool._tools.scenario.isolation import Died, run_isolated
from mpool._tools.scenario.language import MAX_THREADS, Step
from mpool._tools.scenario.machine import Machine
from mpool._tools.scenario.outcome import Failure
from mpool._tools.scenario.source import Mistake

if TYPE_CHECKING:
    from mpool._tools.scenario.player import Player

_POLL_SECONDS = 0.0005


class LoopEnded(Exception):
    """An error that a `repeat` was to run `until`."""


class Escape(Exception):
    """Carries an error out of a callback's steps, and into the code that called it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def _repeat(player: "Player", step: Step) -> None:
    repeats, _, counter = step.arguments
    inner = player.branch()
    inner.until = step.options.get("until", player.until)
    try:
        for index in range(repeats if step.body else 0):
            if counter:
                inner.counters[counter] = index
            inner.play(step.body)
    except LoopEnded:
        if "until" not in step.options:
            raise


def _aside(player: "Player", step: Step) -> Callable[..., None]:
    """The step's body, for another thread or the library to call. What goes wrong in it stops the main thread."""
    machine, counters = player.machine, dict(player.counters)
    machine.is_exact = False

    def play(*_: object, **more_counters: int) -> None:
        inner = type(player)(machine, {**counters, **more_counters})
        try:
            inner.play(step.body)
        except Escape as escape:
            raise escape.error from None
        except Exception as error:
            machine.trouble = machine.trouble or error

    return play


def _thread(player: "Player", step: Step) -> None:
    machine, (copies, _, counter) = player.machine, step.arguments
    machine.threads[:] = [thread for thread in machine.threads if thread.is_alive() or thread.ident is None]
    if len(machine.threads) + (copies or 1) > MAX_THREADS:
        raise Mistake(f"more than the limit of {MAX_THREADS} threads would run at once. Add a `join`")
    for index in range(copies or 1):
        thread = threading.Thread(
            target=_aside(player, step), kwargs={counter: index} if counter else {}, daemon=True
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


def _fork(player: "Player", step: Step) -> None:
    def in_child() -> tuple[str, str, int] | None:
        player.machine.become_child()
        inner = player.branch()
        inner.until = frozenset()
        try:
            inner.play(step.body)
            inner.conclude()
        except (Failure, Mistake) as error:
            return str(error), getattr(error, "rule", ""), error.line
        return None

    trouble = run_isolated(in_child, player.machine.beacon, math.inf)
    if isinstance(trouble, Died):
        raise Failure(f"the forked child {trouble.how}", "crash", player.machine.beacon.line)
    if trouble:
        message, rule, line = trouble
        raise Failure(f"in the forked child: {message}", rule, line) if rule else Mistake(message, line)


def _during(player: "Player", step: Step) -> None:
    machine, play, seen = player.machine, _aside(player, step), count(1)
    target, call = step.arguments
    target = target.partition(":")[0] if call == "open" else target

    def hook(*heard: str) -> None:
        if heard == (target, call) and next(seen) == step.options.get("nth", 1):
            machine.hooks.remove(hook)
            del machine.hooks_to_come[hook]
            play()

    machine.hooks_to_come[hook] = step.line
    machine.hooks.append(hook)


def _on_close(player: "Player", step: Step) -> None:
    player.machine.transports[step.arguments[0]].on_close(_aside(player, step))


def _on_deregister(player: "Player", step: Step) -> None:
    player.machine.pool(step).on_deregister(_aside(player, step))


def _signal(player: "Player", step: Step) -> None:
    player.machine.signals[step.arguments[0]] += 1


def _wait(player: "Player", step: Step) -> None:
    wait_until(player.machine, lambda: player.machine.signals[step.arguments[0]])


def _hang(player: "Player", step: Step) -> None:
    player.machine.hung.add(threading.current_thread())
    threading.Event().wait()


def _escape(player: "Player", step: Step) -> None:
    raise Escape(
        KeyboardInterrupt() if step.name == "interrupt" else RuntimeError(f"raised on line {step.line}")
    )


HANDLERS: dict[str, Handler] = {
    "repeat": _repeat,
    "thread": _thread,
    "join": lambda player, step: join(player.machine),
    "fork": _fork,
    "during": _during,
    "on-close": _on_close,
    "on-deregister": _on_deregister,
    "signal": _signal,
    "wait": _wait,
    "sleep": lambda player, step: time.sleep(step.arguments[0]),
    "hang": _hang,
    "interrupt": _escape,
    "raise": _escape,
}
