"""What holds in every replay, whatever it expects; and, after `tolerate`, which errors the steps explain."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import btl
from btl._spi import lasting_deregister_failures
from leakcheck._spi import LEAK_PHRASES, Error, Leak, counted, error_text
from mpool._base.errors import RegistrationError, TransportGoneError
from mpool._tools.scenario.parse.language import BLOCK, HOLD, LOOKUPS, Step
from mpool._tools.scenario.steps.machine import Machine, Session, Variable
from mpool._tools.scenario.steps.outcome import Failure, Raised
from mpool._tools.scenario.steps.transfers import routes

_MAX_LEAKS_SHOWN = 5
_ALWAYS_SUCCEED = ("finalize", "exit", "drop", "trim", "close")
_ASK_A_DEVICE = (*LOOKUPS, "init", "transport", "load", "reserve", "heap", "runtime-heap", "extend")


def describe_leaks(leaks: Sequence[Leak]) -> str:
    shown = [
        f"{leak.nbytes:,} bytes in {counted(leak.blocks, 'block')} {LEAK_PHRASES[leak.kind]}"
        + (f" (line {leak.stack[0].line})" if leak.stack else "")
        for leak in leaks[-_MAX_LEAKS_SHOWN:]
    ]
    return ", ".join(shown) + f" and {len(leaks) - _MAX_LEAKS_SHOWN:,} more" * (len(leaks) > _MAX_LEAKS_SHOWN)


def unexpected_errors(session: Session) -> list[Error]:
    errors, totals = session.errors(), Counter[str]()
    for error in errors:
        totals[error.kind] += error.count
    return [error for error in reversed(errors) if totals[error.kind] > session.expected_errors[error.kind]]


def _failed_teardown_calls(transport: btl.Simulated) -> int:
    return lasting_deregister_failures(transport) + transport.failures["close"]


def _call_that_failed_by_itself(machine: Machine, transport: btl.Simulated) -> str | None:
    """Each `fail` step explains one failure. A transport may also refuse to close while it still has a region."""
    if lasting_deregister_failures(transport) > machine.planned_faults[transport.name, "deregister"]:
        return "deregister"
    if transport.failures["close"] > machine.planned_faults[transport.name, "close"] and not transport.live:
        return "close"
    return None


def refuse_leaks(unexpected: Sequence[Leak]) -> None:
    if unexpected:
        raise Failure(f"unexpected leak: {describe_leaks(unexpected)}", "leak", unexpected[-1].stack[0].line)


def _judge_report(machine: Machine, session: Session) -> None:
    """Nothing may be in it that the file did not expect or, after `tolerate`, bring about."""
    assert session.report is not None
    leaks = session.report.leaks
    if not machine.tolerates:
        if errors := unexpected_errors(session):
            line = next((frame.line for frame in errors[0].stack[:1] if frame.file == machine.path), 0)
            raise Failure(f"unexpected {errors[0].kind}: {error_text(errors[0])}", "error", line)
        refuse_leaks([leak for leak in leaks if leak.kind not in session.expected_leaks])
    if not machine.is_exact:
        return
    found = sum(leak.nbytes for leak in leaks), sum(leak.blocks for leak in leaks)
    if found != (held := (session.outstanding["bytes"], session.outstanding["blocks"])):
        raise Failure(
            f"the report has leaks of {found[0]:,} bytes in {counted(found[1], 'block')}, "
            f"but {held[0]:,} bytes in {counted(held[1], 'block')} were outstanding",
            "leak count",
        )
    failures = [error for error in session.report.errors if error.kind == "teardown-failure"]
    if failures and not any(map(_failed_teardown_calls, machine.transports.values())):
        raise Failure(f"teardown failed, though no transport did: {failures[0].message}", "teardown failure")
    for transport in machine.transports.values():
        if failures and (call := _call_that_failed_by_itself(machine, transport)):
            reasons = "\n".join(error.message for error in failures)
            raise Failure(
                f"a {call} of {transport.name} failed, and no `fail` step made it fail\n{reasons}",
                f"failed {call}",
            )


def judge_finished_runtimes(machine: Machine) -> None:
    """Checks the report of each runtime that has finalized since the last call."""
    for session in [each for each in machine.unjudged if each.report]:
        machine.unjudged.remove(session)
        _judge_report(machine, session)


def judge_transport(machine: Machine, transport: btl.Simulated) -> None:
    """Checks that nothing is left on a transport. Call it once no runtime uses the transport."""
    name, live, failed = transport.name, len(transport.live), _failed_teardown_calls(transport)
    if machine.failure_was_reported and not machine.is_exact:
        return  # A call may still be in flight.
    if (forgotten := live - lasting_deregister_failures(transport)) > 0:
        raise Failure(f"{counted(forgotten, 'region')} of {name} never got a deregister", "balance")
    if live and not transport.loaded:
        raise Failure(
            f"{name} was unloaded, though a region of it could not be deregistered", "unloaded too soon"
        )
    if transport.loaded and not failed:
        raise Failure(f"{name} stays loaded, though none of its calls failed", "stays loaded")


def judge_transports(machine: Machine) -> None:
    for transport in machine.transports.values():
        judge_transport(machine, transport)
        if _failed_teardown_calls(transport) and not machine.failure_was_reported:
            raise Failure(f"a call into {transport.name} failed, and no report says so", "silent failure")


def _check_keys(machine: Machine, name: str) -> None:
    """One pool at a time, since the keys of those that are gone raise."""
    with contextlib.suppress(TransportGoneError):
        for pool in [None] if machine.variable(name).pool else machine.handles[name].segments:
            with contextlib.suppress(TransportGoneError, RegistrationError):
                list(routes(machine, name, pool))


def check_state(machine: Machine, step: Step) -> None:
    """After a step that succeeded: what it unloaded is out of reach, and every key that can be read is real."""
    if step.name in ("unload", "finalize"):
        state = "closed" if step.name == "finalize" else "detached"
        for pool in machine.runtime(step).pools.values():
            if step.arguments in ((), (pool.name.partition(":")[0],)) and pool.state != state:
                raise Failure(f"{pool.name} is {pool.state} after {step.name}", "pool state")
        if len(machine.unjudged) == 1:
            for name in step.arguments or machine.transports:
                judge_transport(machine, machine.transports[name])
    if step.name in ("unload", "finalize", "load", "flush", "trim"):
        for name, variable in list(machine.variables.values.items()):
            has_keys = variable.is_live and variable.kind in (BLOCK, HOLD)
            if has_keys and variable.session and name in machine.handles:
                _check_keys(machine, name)


def check_ending(step: Step, variable: Variable, was_live: bool, raised: Raised | None) -> None:
    """The first free or release succeeds, whatever has been unloaded, and a second one raises."""
    if was_live and raised and variable.kind in (BLOCK, HOLD):
        raise Failure(f"the first {step.name} raised {raised.names[0]}: {raised.message}", "first ending")
    if not was_live and not raised:
        raise Failure(f"a second {step.name} succeeded", "second ending")


def is_explained(machine: Machine, step: Step, raised: Raised) -> bool:
    """Whether the library may raise this, in the state that the steps have put it in."""
    name = raised.names[0]
    runtimes = [session.runtime for session in machine.sessions.values()]
    if step.name in _ALWAYS_SUCCEED:
        return False
    if name == "finalized":
        return any(runtime._state.context.is_finalized for runtime in runtimes)
    if name == "transport-gone":
        states = [pool.state for runtime in runtimes for pool in runtime._state.every_pool]
        return not states or "detached" in states or "closed" in states or not machine.unjudged
    if name in ("limit", "registration", "unavailable"):
        return step.name in (*_ASK_A_DEVICE, "send", "receive")
    return name != "mpool" or not machine.is_exact
