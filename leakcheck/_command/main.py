"""The `leakcheck` command: run a program, merge reports, or take a snapshot."""

import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from leakcheck._analysis.findings import Findings, Run, combine, distinct
from leakcheck._command import launch, run_folder
from leakcheck._command.exit_status import BAD_INPUT, status_of, tell
from leakcheck._command.options import Options, load, usage
from leakcheck._command.outputs import Outputs
from leakcheck._command.pass_or_fail import PassOrFail, check_activity
from leakcheck._command.sampler import Sampler
from leakcheck._ledger import journal
from leakcheck._support import procfs
from leakcheck._support.input import InputError
from leakcheck._watcher import build, preload


def _folder_prefix(command_pid: int) -> str:
    return f"leakcheck-{command_pid}-"


def _signal_notice(run: Run) -> tuple[str, ...]:
    if run.status is None or run.status >= 0:
        return ()
    name = next((known.name for known in signal.Signals if known == -run.status), "unnamed")
    return (f"Process terminating with default action of signal {-run.status} ({name}): {run.program}",)


def _report(
    whole: Findings, parts: list[Findings], options: Options, rules: PassOrFail, outputs: Outputs
) -> Findings:
    """Report what is known of the run as a whole, joined with each process's part."""
    whole = check_activity(whole, parts, options)
    findings = rules.apply(combine(whole.program, [whole, *parts]))
    outputs.write(findings, lambda: [rules.apply(part) for part in _by_process(whole, parts)])
    return findings


def _by_process(whole: Findings, parts: list[Findings]) -> Iterator[Findings]:
    """Splits a run by process, for file names with %p. What concerns the whole run goes with the program."""
    yield combine(whole.program, [whole, *(part for part in parts if part.program.pid == whole.program.pid)])
    for index, part in enumerate(parts):
        if part.program.pid != whole.program.pid:
            # To a later merge, each file is a run of its own.
            runs = (Run(f"{run.id}.{index}", part.program, None, run.seconds) for run in whole.runs)
            yield part._replace(runs=tuple(runs))


def _watcher(options: Options, folder: Path) -> tuple[Path | None, tuple[str, ...]]:
    """Returns the library to preload, or else a notice that says why there is none."""
    try:
        return (build.library(folder) if options.native else None), ()
    except build.BuildError as error:
        return None, (preload.not_watched(str(error)),)


def _run(options: Options, rules: PassOrFail, outputs: Outputs) -> int:
    try:
        temporary = tempfile.TemporaryDirectory(
            prefix=_folder_prefix(os.getpid()), ignore_cleanup_errors=True
        )
        folder = Path(temporary.name).absolute()
        (folder / journal.INTACT).touch()
    except OSError as error:
        raise InputError(f"cannot make a folder for the leak ledger (set TMPDIR): {error}") from None
    with temporary:
        sampler = Sampler(str(folder))
        watcher, unwatched = _watcher(options, folder)
        pid, status, seconds, started = launch.run(options, str(folder), watcher, sampler.sample)
        run_folder.await_stragglers(folder)
        sampler.sample(seconds)
        parts, errors = run_folder.read(folder, options.kernel_check, sampler.series)
        unwatched += tuple(preload.obstacles(started)) if watcher else ()
        # These are only notes, since ordinary programs run static helpers such as ldconfig.
        children = preload.programs_started(folder) if options.trace_children else []
        notes = tuple(line for line in preload.obstacles(*children) if line not in unwatched)
    program = procfs.this_process()._replace(pid=pid, parent=os.getpid(), command=options.operands)
    run = Run(os.urandom(16).hex(), program, status, round(seconds, 4))
    whole = Findings(
        program, errors=tuple(errors), notes=notes, notices=_signal_notice(run) + unwatched, runs=(run,)
    )
    try:
        check_status = 0 if _report(whole, parts, options, rules, outputs).ok else options.error_exitcode
    except InputError as error:
        tell(str(error))
        check_status = BAD_INPUT
    return launch.die_of(-status) if status < 0 else (status or check_status)


def _merge(options: Options, rules: PassOrFail, outputs: Outputs) -> int:
    from leakcheck._command.merge import merge

    merged = merge(options.operands, options.expect_reports)
    return 0 if _report(merged, [], options, rules, outputs).ok else options.error_exitcode


def _run_folder_of(pid: int) -> Path:
    """Returns the folder of the run that `pid` leads or belongs to, from its processes' environments."""
    folders = {
        int(name): procfs.variable(int(name), journal.RUN_VARIABLE)
        for name in os.listdir("/proc")
        if name.isdecimal()
    }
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
    if options.ignored:
        tell(f"ignoring {', '.join(distinct(options.ignored))}: no effect on a check of registered memory")
    rules, outputs = PassOrFail(options), Outputs(options)
    if options.snapshot:
        return _snapshot(options.snapshot, options, rules, outputs)
    try:
        return (_merge if options.merge else _run)(options, rules, outputs)
    except launch.LaunchError as error:
        tell(str(error))
        return error.status


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return status_of(lambda: _dispatch(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        return launch.die_of(signal.SIGINT)
