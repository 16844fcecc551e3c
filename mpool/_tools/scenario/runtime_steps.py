"""Steps that set a replay up, and that start and stop runtimes and transports."""

import atexit
from typing import TYPE_CHECKING

import btl
from mpool._freshness.userfaultfd import why_unavailable
from mpool._tools.scenario import transports
from mpool._tools.scenario.cursor import Handler
from mpool._tools.scenario.language import Step, as_keywords
from mpool._tools.scenario.lint import MAIN, setting
from mpool._tools.scenario.outcome import Skip
from mpool._tools.scenario.values import FEATURES

if TYPE_CHECKING:
    from mpool._tools.scenario.player import Player


def _transport(player: "Player", step: Step) -> None:
    transport = player.machine.declare(step)
    if (session := player.machine.sessions.get(MAIN)) and session.report is None:
        session.runtime.load(transport)


def _set(player: "Player", step: Step) -> None:
    player.machine.settings.update([setting(*step.arguments)])


def _hints(player: "Player", step: Step) -> None:
    player.machine.hints = as_keywords(step) or None


def _require(player: "Player", step: Step) -> None:
    feature, backend = step.arguments[0], player.machine.conditions.backend
    if feature == "monitor" and (reason := why_unavailable()):
        raise Skip(f"it requires the monitor. {reason}")
    try:
        if feature not in FEATURES:
            transports.try_out(feature)
        elif backend != transports.NO_BACKEND and not getattr(transports.try_out(backend), "keep_idle", True):
            raise Skip(f"it requires idle regions, and {backend} keeps none")
    except btl.UnavailableError as error:
        raise Skip(f"it requires {feature}. {error}") from None


def _tolerate(player: "Player", step: Step) -> None:
    player.machine.tolerates = True


def _fail(player: "Player", step: Step) -> None:
    target, call, number = step.arguments
    transport, device = player.machine.transport(target)
    transport.fail(device, call, number, step.options.get("nth", 1))


def _init(player: "Player", step: Step) -> None:
    player.judge_finished_runtimes()
    player.machine.start(step.options.get("runtime", MAIN), step.options.get("transports"))


def _finalize(player: "Player", step: Step) -> None:
    player.machine.finalize(player.machine.session(step))


def _exit(player: "Player", step: Step) -> None:
    """The interpreter's own exit handlers run, and the process stays to check what they did."""
    for session in player.machine.unjudged:
        player.machine.note_stats(session)
    atexit._run_exitfuncs()  # noqa: SLF001 (the standard library has no other way)


def _load(player: "Player", step: Step) -> None:
    player.machine.session(step).runtime.load(player.machine.transports[step.arguments[0]])


def _unload(player: "Player", step: Step) -> None:
    player.machine.session(step).runtime.unload(step.arguments[0])


def _close_module(player: "Player", step: Step) -> None:
    player.machine.session(step).runtime.close_module(step.arguments[0])


HANDLERS: dict[str, Handler] = {
    "transport": _transport,
    "set": _set,
    "hints": _hints,
    "require": _require,
    "tolerate": _tolerate,
    "fail": _fail,
    "init": _init,
    "finalize": _finalize,
    "exit": _exit,
    "load": _load,
    "unload": _unload,
    "close-module": _close_module,
}
