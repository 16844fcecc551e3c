"""Steps that set a replay up, and that start and stop runtimes and transports."""

import atexit

import btl
from mpool._base.settings import read_settings
from mpool._freshness import monitors
from mpool._tools.scenario.parse.language import Step, as_keywords
from mpool._tools.scenario.parse.lint import MAIN, setting
from mpool._tools.scenario.parse.values import FEATURES
from mpool._tools.scenario.steps import backends, invariants
from mpool._tools.scenario.steps.machine import Machine
from mpool._tools.scenario.steps.outcome import Skip


def do_transport(machine: Machine, step: Step, name: str) -> None:
    transport = machine.declare(step)
    if (session := machine.sessions.get(MAIN)) and session.report is None:
        session.runtime.load(transport)


def do_set(machine: Machine, step: Step, name: str, text: str) -> None:
    machine.settings.update([setting(name, text)])


def do_hints(machine: Machine, step: Step) -> None:
    machine.hints = as_keywords(step) or None


def do_require(machine: Machine, step: Step, feature: str) -> None:
    backend = machine.conditions.backend
    choice = str(machine.settings.get("monitor") or read_settings({}).monitor)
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


def do_tolerate(machine: Machine, step: Step) -> None:
    machine.tolerates = True


def do_fail(machine: Machine, step: Step, target: str, call: str, number: int) -> None:
    transport, device = machine.transport(target)
    transport.fail(device, call, number, step.options.get("nth", 1))
    machine.planned_faults[transport.name, call] += 1


def do_init(machine: Machine, step: Step) -> None:
    invariants.judge_finished_runtimes(machine)
    machine.start(step.options.get("runtime", MAIN), step.options.get("transports"))


def do_finalize(machine: Machine, step: Step) -> None:
    machine.finalize(machine.session(step))


def do_exit(machine: Machine, step: Step) -> None:
    """The interpreter's own exit handlers run, and the process stays to check what they did."""
    for session in machine.unjudged:
        machine.note_stats(session)
    atexit._run_exitfuncs()  # noqa: SLF001 (the standard library has no other way)


def do_load(machine: Machine, step: Step, name: str) -> None:
    machine.runtime(step).load(machine.transports[name])


def do_unload(machine: Machine, step: Step, name: str) -> None:
    machine.runtime(step).unload(name)


def do_close_module(machine: Machine, step: Step, name: str) -> None:
    machine.runtime(step).close_module(name)
