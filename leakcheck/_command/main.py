"""The `leakcheck` command: run a program, merge reports, or take a snapshot."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from leakcheck._analysis.findings import Error, Findings, Run, combine
from leakcheck._command import launch, run_folder
from leakcheck._command.exit_status import status_of, tell
from leakcheck._command.options import Options, load, usage
from leakcheck._command.outputs import Outputs
from leakcheck._command.pass_or_fail import PassOrFail, check_activity
from leakcheck._command.sampler import Sampler
from leakcheck._ledger import journal
from leakcheck._support import procfs
from leakcheck._support.grouping import distinct
from leakcheck._support.input import InputError
from leakcheck._support.procfs import Process
from leakcheck._watcher import board, preload


def _folder_prefix(command_pid: int) -> str:
    return f"leakcheck-{command_pid}-"


def _describe_signal(number: int) -> str:
    return f"signal {number} ({next((known.name for known in signal.Signals if known == number), 'unnamed')})"


def _crash_notices(
    program: Process, status: int, parts: list[Findings], signals: Mapping[int, int]
) -> tuple[str, ...]:
    """Names what killed the program, and each child with leaks, since a crash is then the thing to fix."""
    leaky = [part.program for part in parts if part.leaks and part.program.pid != program.pid]
    killed = {program: -status} if status < 0 else {}
    killed |= {process: signals[process.pid] for process in leaky if process.pid in signals}
    notices = [
        f"Process terminating with default action of {_describe_signal(number)}: {process}"
        for process, number in killed.items()
    ]
    if leaky and 0 < (number := status - 128) <= signal.SIGSYS and number not in killed.values():
        cause = _describe_signal(number)
        notices.append(
            f"The program exited with status {status}, which is how launchers report a child's {cause}."
        )
    return tuple(notices)


def _report(
    whole: Findings, parts: list[Findings], options: Options, rules: PassOrFail, outputs: Outputs
) -> Findings:
    """Report what is known of the run as a whole, joined with each process's part."""
    whole = check_activity(whole._replace(notes=options.notes + whole.notes), parts, options)
    findings = rules.apply(combine(whole.program, [whole, *parts]))
    outputs.write(findings, lambda: rules.apply_to_parts(_by_process(whole, parts), findings))
    return findings


def _by_process(whole: Findings, parts: list[Findings]) -> Iterator[Findings]:
    """Splits a run by process, for file names with %p. What concerns the whole run goes with the program."""
    yield combine(whole.program, [whole, *(part for part in parts if part.program.pid == whole.program.pid)])
    for index, part in enumerate(parts):
        if part.program.pid != whole.program.pid:
            # To a later merge, each file is a run of its own.
            runs = (Run(f"{run.id}.{index}", part.program, None, run.seconds) for run in whole.runs)
            yield part._replace(runs=tuple(runs))


def _make_run_folder(outer: Path) -> Path:
    """Root's children may change their user. Its folder is then open to all, under a name that only they are told."""
    folder = Path(
        tempfile.mkdtemp(prefix=_folder_prefix(os.getpid()), suffix=os.urandom(16).hex(), dir=outer)
    )
    if not os.geteuid():
        outer.chmod(0o711)
        folder.chmod(0o777)
    (folder / journal.INTACT).touch()
    board.create(folder)
    return folder


def _read_run(
    folder: Path, ending: launch.Ending, sampler: Sampler, options: Options, failure: str
) -> tuple[Findings, list[Findings]]:
    """Returns what is known of the run as a whole, and each process's part."""
    tree = sampler.tree
    posted = board.Board(folder)
    counted = {
        tree.known[pid]: count
        if count.is_final or not posted.was_explained_at_exit(pid)
        else replace(count, unexplained=0)
        for pid, count in sampler.kernel.counts.items()
    }
    parts, errors = run_folder.read(folder, options.kernel_check, sampler.series, counted)
    tree.include(part.program for part in parts)
    parts = [part for part in parts if not tree.is_skipped(part.program.pid)]
    if options.native:
        errors += preload.not_watched(
            posted,
            ending.program,
            failure,
            lambda path: options.trace_children and not tree.skips_program(path),
            must_watch=not options.counts_at_exit,
        )
    if tree.spans_hosts:
        message = (
            "Ranks on other hosts were not watched. Run each rank under leakcheck, and merge their reports."
        )
        errors.append(Error("not-watched", message, is_warning=True))
    outliving = tuple(
        f"{tree.known[pid]} outlived the program, so what it does later is not checked."
        for pid in tree.outliving
        if tree.is_checked(pid)
    )
    program = procfs.this_process()._replace(pid=ending.pid, parent=os.getpid(), command=options.operands)
    run = Run(os.urandom(16).hex(), program, ending.status, round(ending.seconds, 4))
    crashes = _crash_notices(program, ending.status, parts, tree.signals)
    return Findings(program, (), tuple(errors), (), crashes, outliving, (run,)), parts


def _run(options: Options, rules: PassOrFail, outputs: Outputs) -> int:
    try:
        temporary = tempfile.TemporaryDirectory(
            prefix=_folder_prefix(os.getpid()), ignore_cleanup_errors=True
        )
        outer = Path(temporary.name).absolute()
        folder = _make_run_folder(outer)
    except OSError as error:
        raise InputError(f"cannot make a folder for the leak ledger (set TMPDIR): {error}") from None

    def check() -> int:
        with temporary:
            whole, parts = _read_run(folder, ending, sampler, options, failure)
        return 0 if _report(whole, parts, options, rules, outputs).ok else options.error_exitcode

    with temporary:
        sampler = Sampler(str(folder), options)
        watcher, failure = preload.library(outer) if options.native else (None, "")
        ending = launch.run(options, str(folder), watcher, sampler)
        run_folder.await_stragglers(folder, sampler.poll)
        sampler.finish(ending.seconds)
        check_status = status_of(check)  # Whatever becomes of the report, a failed program keeps its status.
    return launch.die_of(-ending.status) if ending.status < 0 else (ending.status or check_status)


def _merge(options: Options, rules: PassOrFail, outputs: Outputs) -> int:
    from leakcheck._command.merge import merge

    merged = merge(options.operands, options.expect_reports)
    return 0 if _report(merged, [], options, rules, outputs).ok else options.error_exitcode


def _run_folder_of(pid: int) -> Path:
    """Returns the folder of the run that `pid` leads or belongs to, from its processes' environments."""
    folders = {each: procfs.variable(each, journal.RUN_VARIABLE) for each in procfs.all_pids()}
    led = (folder for folder in folders.values() if os.path.basename(folder).startswith(_folder_prefix(pid)))
    folder = next(led, folders.get(pid, ""))
    if not os.path.isdir(folder):
        raise InputError(
            f"--snapshot={pid}: that is neither a leakcheck of yours nor a process running under one"
        )
    return Path(folder)


def _snapshot(pid: int, options: Options, rules: PassOrFail, outputs: Outputs) -> int:
    folder = _run_folder_of(pid)
    parts, errors = run_folder.read(folder, options.kernel_check, {})
    program = procfs.this_process()._replace(pid=pid, command=(f"--snapshot={pid}",))
    whole = Findings(program, errors=tuple(errors), runs=(Run(os.urandom(16).hex(), program, None, 0),))
    _report(whole, parts, options, rules, outputs)
    return 0  # What a running program holds is not a leak yet.


def _dispatch(arguments: Sequence[str]) -> int:
    try:
        folder = Path.cwd()
    except FileNotFoundError:
        raise InputError("the current folder no longer exists") from None
    options = load(arguments, folder)
    if options.help:
        print(usage())
        return 0
    if options.version:
        from importlib.metadata import version

        print(f"leakcheck-{version('mpool-leakcheck')}")
        return 0
    if options.snapshot and (options.operands or options.merge):
        raise InputError("--snapshot takes neither a program nor --merge")
    if not options.snapshot and not options.operands:
        missing = "--merge needs reports or folders of them" if options.merge else "no program to run"
        raise InputError(f"{missing}. See leakcheck --help.")
    if options.ignored and options.verbosity > 0:
        tell(f"ignoring {', '.join(distinct(options.ignored))}: no effect on a check of registered memory")
    rules, outputs = PassOrFail(options), Outputs(options)
    if options.snapshot:
        return _snapshot(options.snapshot, options, rules, outputs)
    return (_merge if options.merge else _run)(options, rules, outputs)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return status_of(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        return launch.die_of(signal.SIGINT)
