"""The `expect` steps."""

import errno
import os

import leakcheck
from leakcheck._spi import LEAK_PHRASES, Error, Leak, counted, error_text
from mpool._tools.common.threads import threads
from mpool._tools.scenario.parse.language import Step
from mpool._tools.scenario.parse.lint import MAIN
from mpool._tools.scenario.parse.values import Amount, Spot, statistic
from mpool._tools.scenario.steps.control_steps import join, wait_until
from mpool._tools.scenario.steps.cursor import Cursor
from mpool._tools.scenario.steps.invariants import describe_leaks, unexpected_errors
from mpool._tools.scenario.steps.machine import Heard
from mpool._tools.scenario.steps.memory import load, pieces
from mpool._tools.scenario.steps.memory_steps import touched_span
from mpool._tools.scenario.steps.outcome import Failure, Raised
from mpool._tools.scenario.steps.transfers import segments_of

_MAX_CALLS_SHOWN = 20


def do_expect_hit(cursor: Cursor, step: Step) -> None:
    """Judges by the calls that the transport got, so that wrong counts in the cache cannot hide a fault."""
    if cursor.raised:
        raise Failure(f"the step before raised {cursor.raised.names[0]}: {cursor.raised.message}")
    pool, heard = step.options.get("pool"), cursor.calls(own=True)
    made = [each for each in heard if each.call.name == "register" and pool in (None, each.target)]
    if made and step.name == "expect hit":
        raise Failure(f"it was a miss: {made[0].target} registered {made[0].call.nbytes:,} bytes")
    if not made and step.name == "expect miss":
        raise Failure("it was a hit: no device was asked to register")


do_expect_miss = do_expect_hit


def _check_raised(raised: Raised, step: Step, name: str, text: str | None) -> None:
    if name not in raised.names:
        raise Failure(f"the step before raised {raised.names[0]} instead: {raised.message}")
    if text and text not in raised.message:
        raise Failure(f"the error says something else: {raised.message}")
    if step.options.get("status", raised.status) != raised.status:
        raise Failure(
            f"its status is {errno.errorcode.get(raised.status or 0, raised.status)}: {raised.message}"
        )


def do_expect_error(cursor: Cursor, step: Step, name: str, text: str | None) -> None:
    """Of what the step before raised, or else of what has been recorded since the last such `expect`."""
    raised = cursor.raised
    was_raised = raised is not None and (not cursor.is_explained or name in raised.names)
    if raised and was_raised:
        _check_raised(raised, step, name, text)
        cursor.is_explained = True
    recorded: list[Error] = []
    wanted = step.options.get("runtime")
    for session_name, session in list(cursor.machine.sessions.items()):
        if wanted in (None, session_name):
            if not was_raised and session.report is None and name == "unmapped-while-held":
                leakcheck.snapshot()  # What the monitor saw is written down now.
            errors = [error for error in session.errors() if error.kind == name]
            if (total := sum(error.count for error in errors)) > session.expected_errors[name]:
                session.expected_errors[name] = total
                recorded += errors
    if not was_raised and not recorded:
        raise Failure(f"the step before succeeded, and no {name} was recorded")
    if not was_raised and text and not any(text in error_text(each) for each in recorded):
        raise Failure(f"the error says something else: {error_text(recorded[-1])}")


def _matches(cursor: Cursor, heard: Heard, call: str, subject: str) -> bool:
    if heard.call.name != call:
        return False
    if subject in ("", heard.target, heard.call.device):
        return True
    variable = cursor.machine.variables.values.get(subject)
    return variable is not None and 0 <= variable.address - heard.call.address < heard.call.nbytes


def _spelled(cursor: Cursor, heard: Heard) -> str:
    call, variables = heard.call.name, cursor.machine.variables.values
    subject = next((name for name in variables if _matches(cursor, heard, call, name)), heard.target)
    return f"{call}:{subject}"


def do_expect_calls(cursor: Cursor, step: Step, *patterns: tuple[str, str]) -> None:
    wanted, heard = [pattern for pattern in patterns if pattern[0] != "none"], cursor.calls()
    pairs = zip(heard, wanted, strict=False)
    if len(wanted) != len(heard) or not all(_matches(cursor, each, *pattern) for each, pattern in pairs):
        shown = " ".join(_spelled(cursor, each) for each in heard[:_MAX_CALLS_SHOWN])
        more = f" and {len(heard) - _MAX_CALLS_SHOWN:,} more" * (len(heard) > _MAX_CALLS_SHOWN)
        raised = f", and then {cursor.raised.names[0]}: {cursor.raised.message}" if cursor.raised else ""
        raise Failure(f"the calls were: {shown or 'none'}{more}{raised}")


def do_expect_pool(cursor: Cursor, step: Step, name: str, state: str) -> None:
    pool = cursor.machine.runtime(step).pools.get(name)
    if (pool.state if pool else "absent") != state:
        raise Failure(f"{name} is {pool.state}" if pool else f"the runtime has no pool {name}")


def do_expect_stat(cursor: Cursor, step: Step, word: str, amount: Amount) -> None:
    name = statistic(word)
    runtime, pool = cursor.machine.runtime(step), step.options.get("pool")
    if pool and pool not in runtime.pools:
        raise Failure(f"the runtime has no pool {pool}")
    heap = step.options.get("heap")
    stats = (cursor.machine.handle(heap) if heap else runtime.pools[pool] if pool else runtime).stats()
    if not amount.admits(stats[name]):
        raise Failure(f"{name} is {stats[name]:,}")


def do_expect_live(cursor: Cursor, step: Step, target: str, amount: Amount) -> None:
    transport, device = cursor.machine.transport(target)

    def live() -> int:
        return sum(device in (None, region.device) for region in transport.live)

    wait_until(cursor.machine, lambda: amount.admits(live()), step.options.get("within", 0))
    if not amount.admits(found := live()):
        raise Failure(f"{target} has {counted(found, 'region')}")


def do_expect_loaded(cursor: Cursor, step: Step, name: str) -> None:
    transport = cursor.machine.transports[name]
    if transport.loaded != (step.name == "expect loaded"):
        raise Failure(f"{transport.name} is {'loaded' if transport.loaded else 'not loaded'}")


do_expect_unloaded = do_expect_loaded


def do_expect_segments(cursor: Cursor, step: Step, name: str, amount: Amount) -> None:
    found = sum(
        len(segments) for _, _, segments in segments_of(cursor.machine, name, step.options.get("pool"))
    )
    if not amount.admits(found):
        raise Failure(f"{name} has {counted(found, 'segment')}")


def do_expect_data(cursor: Cursor, step: Step, spot: Spot, size: int, byte: int) -> None:
    for address, nbytes in pieces(*touched_span(cursor.machine, spot, size)):
        try:
            rest = load(address, nbytes).lstrip(bytes([byte]))
        except OSError:
            raise Failure("this memory is not mapped") from None
        if rest:
            offset = address + nbytes - len(rest) - cursor.machine.variable(spot.name).address
            raise Failure(f"byte {offset:,} of {spot.name} is {rest[0]:#04x}")


def do_expect_apart(cursor: Cursor, step: Step, *names: str) -> None:
    one, other = map(cursor.machine.variable, names)
    overlap = one.address < other.address + other.nbytes and other.address < one.address + one.nbytes
    if overlap != (step.name == "expect overlap"):
        raise Failure("they overlap" if overlap else "they do not overlap")


do_expect_overlap = do_expect_apart


def do_expect_signals(cursor: Cursor, step: Step, event: str, amount: Amount) -> None:
    if not amount.admits(found := cursor.machine.signals[event]):
        raise Failure(f"{event} was signalled {counted(found, 'time')}")


def do_expect_threads(cursor: Cursor, step: Step, amount: Amount) -> None:
    """By the kernel's count, without the scenario's own and io_uring's workers."""

    def others() -> int:
        own = {str(os.getpid()), *(str(thread.native_id) for thread in cursor.machine.threads)}
        return len(threads().keys() - own)

    # A thread that has been joined may stay listed for a moment.
    wait_until(cursor.machine, lambda: amount.admits(others()), 1.0)
    if not amount.admits(found := others()):
        raise Failure(f"{counted(found, 'other thread')} running")


def do_expect_warning(cursor: Cursor, step: Step, text: str) -> None:
    if not any(text in warning for warning in cursor.machine.warnings):
        raise Failure(f"the warnings were: {'; '.join(cursor.machine.warnings) or 'none'}")


def _report_for(cursor: Cursor, step: Step) -> leakcheck.Report:
    """The final report. Before the file's last action, it is a snapshot of what that would say now."""
    machine = cursor.machine
    session = machine.session(step)
    if session.report is None and cursor.is_outermost and step.line > machine.outline.last_action:
        join(machine)
        machine.finalize(session)
    return session.report or leakcheck.snapshot()


def _leaks_for(cursor: Cursor, step: Step) -> list[Leak]:
    """A snapshot has what is tracked, and a runtime's report does not."""
    report = _report_for(cursor, step)
    is_final = report is cursor.machine.session(step).report
    return report.leaks + (cursor.machine.tracked_leaks() if is_final else [])


def do_expect_clean(cursor: Cursor, step: Step) -> None:
    if step.options.get("runtime", MAIN) not in cursor.machine.sessions:
        return
    if leaks := _leaks_for(cursor, step):
        raise Failure(f"there are leaks: {describe_leaks(leaks)}")
    if errors := unexpected_errors(cursor.machine.session(step)):
        raise Failure(f"there is an error: {error_text(errors[0])}")


def do_expect_leak(cursor: Cursor, step: Step, kind: str, nbytes: int) -> None:
    every_leak, session = _leaks_for(cursor, step), cursor.machine.session(step)
    leaks = [leak for leak in every_leak if leak.kind == kind]
    found = {"blocks": sum(leak.blocks for leak in leaks), "records": len(leaks)}
    counts_agree = all(step.options.get(key, value) == value for key, value in found.items())
    if sum(leak.nbytes for leak in leaks) != nbytes or not counts_agree:
        raise Failure(f"the leaks are: {describe_leaks(every_leak) or 'none'}")
    if "line" in step.options and step.options["line"] not in [leak.stack[0].line for leak in leaks]:
        raise Failure(f"what is {LEAK_PHRASES[kind]} comes from other lines: {describe_leaks(leaks)}")
    if session.report is not None:
        session.expected_leaks.add(kind)
        if kind == "possible":
            cursor.machine.expected_tracked |= cursor.machine.tracked


def do_expect_report(cursor: Cursor, step: Step, text: str) -> None:
    if text not in str(_report_for(cursor, step)):
        raise Failure("the report does not say so")
