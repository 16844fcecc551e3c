"""`mpool conform TRANSPORT`: runs each check in a child, and prints the table."""

import argparse
from collections.abc import Callable
from functools import partial

import btl
from leakcheck._spi import InputError
from mpool._tools.common.isolation import Beacon, Died, run_isolated, warm_up
from mpool._tools.common.terminal import ProgressBar, say, say_table, seconds
from mpool._tools.conform import component_checks, device_checks
from mpool._tools.conform.bench import Bench, Fault, Probe, Remark, Untestable, load
from mpool._transport.failures import describe

_Row = tuple[str, str]  # A verdict, and its reason.
_BY_WEIGHT = ("SKIP", "PASS", "NOTE", "FAIL")


def _judge(check: Callable[[], str]) -> _Row:
    try:
        return "PASS", check()
    except Fault as fault:
        return "FAIL", str(fault)
    except Untestable as reason:
        return "SKIP", str(reason)
    except Remark as remark:
        return "NOTE", str(remark)


def _on_each_device(check: Callable[[Probe], str]) -> Callable[[Bench], str]:
    """Makes a check that runs on every device, and gives the worst of their results."""

    def on_each(bench: Bench) -> str:
        bench.open()
        rows = {probe.device.name: _judge(partial(check, probe)) for probe in bench.probes()}
        if not rows:
            raise Untestable("no device takes host memory")
        name = max(rows, key=lambda name: _BY_WEIGHT.index(rows[name][0]))
        verdict, reason = rows[name]
        if len(set(rows.values())) > 1:
            reason = f"device {name}: {reason}"
        if verdict != "PASS":
            raise {"FAIL": Fault, "SKIP": Untestable, "NOTE": Remark}[verdict](reason)
        bench.close()
        return reason

    return on_each


CHECKS: dict[str, Callable[[Bench], str]] = {
    "opening": component_checks.opening,
    "balance": _on_each_device(device_checks.balance),
    "memory left pinned": _on_each_device(device_checks.pinned_memory),
    "trait: alignment": _on_each_device(device_checks.alignment),
    "trait: overlap": _on_each_device(device_checks.overlap),
    "trait: by_address": _on_each_device(device_checks.by_address),
    "trait: access": _on_each_device(device_checks.access),
    "trait: max_region_bytes": _on_each_device(device_checks.region_size),
    "trait: max_regions": _on_each_device(device_checks.region_count),
    "trait: threading": _on_each_device(device_checks.threading_level),
    "error returns": _on_each_device(device_checks.error_returns),
    "unmapped region": _on_each_device(device_checks.unmapped_region),
    "reopening": component_checks.reopening,
    "threads left running": component_checks.threads_left,
    "library unmapped": component_checks.library_unmapped,
    "fork": component_checks.forking,
    "under a runtime": component_checks.under_a_runtime,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("transport", metavar="TRANSPORT", help="a name, module:object, or the path of a .so")
    parser.add_argument("--options", default="", metavar="TEXT", help="given to a native transport's open")
    parser.add_argument(
        "--timeout", type=seconds, default=30.0, metavar="SECONDS", help="for each check (default: 30)"
    )


def _run_check(check: Callable[[Bench], str], target: str, options: str) -> _Row:
    """In a child. The parent never loads the transport, whose constructors may crash too."""
    try:
        bench = Bench(load(target, options))
    except Exception as error:
        return "ERROR", describe(error)
    try:
        return _judge(partial(check, bench))
    except btl.UnavailableError as error:
        return "ERROR", str(error)


def run(arguments: argparse.Namespace) -> int:
    warm_up()
    rows: list[tuple[str, str, str]] = []
    with ProgressBar(arguments.transport) as bar:
        for name, check in CHECKS.items():
            work = partial(_run_check, check, arguments.transport, arguments.options)
            bar.show(len(rows), len(CHECKS))
            result = run_isolated(work, Beacon.shared(), arguments.timeout)
            verdict, reason = ("FAIL", f"it {result.how}") if isinstance(result, Died) else result
            if verdict == "ERROR" and not rows:
                raise InputError(f"{arguments.transport} cannot be checked: {reason}")
            rows.append((name, "FAIL" if verdict == "ERROR" else verdict, reason))
            if rows[0][1] == "FAIL":  # Every other check opens it too.
                break
    say_table([("Check", "Result", "Detail"), *rows])
    failed = [name for name, verdict, _ in rows if verdict == "FAIL"]
    passed = sum(verdict in ("PASS", "NOTE") for _, verdict, _ in rows)
    say()
    if failed:
        say(f"{arguments.transport} does not conform: {', '.join(failed)}")
    else:
        say(f"{arguments.transport} conforms: {passed} checks passed, and {len(rows) - passed} did not apply")
    return 1 if failed else 0
