"""Steps that set a replay up, and that start and stop runtimes and transports."""

import atexit

import btl
from mpool._base.settings import read_settings
from mpool._freshness import monitors
from mpool._tools.scenario.parse.language import Step, as_keywords
from mpool._tools.scenario.parse.lint import MAIN, setting
from mpool._tools.scenario.parse.values import FEATURES
from mpool._tools.scenario.steps import backends
from mpool._tools.scenario.steps.cursor import Cursor, Handler
from mpool._tools.scenario.steps.outcome import Skip


def _transport(cursor: Cursor, step: Step) -> None:
    transport = cursor.machine.declare(step)
    if (session := cursor.machine.sessions.get(MAIN)) and session.report is None:
        session.runtime.load(transport)


def _set(cursor: Cursor, step: Step) -> None:
    cursor.machine.settings.update([setting(*step.arguments)])


def _hints(cursor: Cursor, step: Step) -> None:
    cursor.machine.hints = as_keywords(step) or None


def _require(cursor: Cursor, step: Step) -> None:
    feature, backend = step.arguments[0], cursor.machine.conditions.backend
    choice = str(cursor.machine.settings.get("monitor") or read_settings({}).monitor)
    if feature == "monitor" and (reason := monitors.why_unavailable(choice)):
        raise Skip(f"it requires the monitor. {reason}")
    if feature == "hooks" and (reason := monitors.why_unavailable("hooks")):
        raise Skip(f"it requires hooks. {reason}")
    try:
        if feature not in FEATURES:
            backends.try_out(feature)
        elif backend != backends.NO_BACKEND and not getattr(backends.try_out(backend), "keep_idle", True):
            raise Skip(f"it requires idle regions, and {backend} keeps none")
    except btl.UnavailableError as error:
        raise Skip(f"it requires {feature}. {error}") from None


def _tolerate(cursor: Cursor, step: Step) -> None:
    cursor.machine.tolerates = True


def _fail(cursor: Cursor, step: Step) -> None:
    target, call, number = step.arguments
    transport, device = cursor.machine.transport(target)
    transport.fail(device, call, number, step.options.get("nth", 1))
    cursor.machine.planned_faults[transport.name, call] += 1


def _init(cursor: Cursor, step: Step) -> None:
    cursor.judge_finished_runtimes()
    cursor.machine.start(step.options.get("runtime", MAIN), step.options.get("transports"))


def _finalize(cursor: Cursor, step: Step) -> None:
    cursor.machine.finalize(cursor.machine.session(step))


def _exit(cursor: Cursor, step: Step) -> None:
    """The interpreter's own exit handlers run, and the process stays to check what they did."""
    for session in cursor.machine.unjudged:
        cursor.machine.note_stats(session)
    atexit._run_exitfuncs()  # noqa: SLF001 (the standard library has no other way)


def _load(cursor: Cursor, step: Step) -> None:
    cursor.machine.session(step).runtime.load(cursor.machine.transports[step.arguments[0]])


def _unload(cursor: Cursor, step: Step) -> None:
    cursor.machine.session(step).runtime.unload(step.arguments[0])


def _close_module(cursor: Cursor, step: Step) -> None:
    cursor.machine.session(step).runtime.close_module(step.arguments[0])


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
