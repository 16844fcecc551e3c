"""The `mpool explore` command, which runs a scenario's teardown in every order, with faults."""

import argparse
import os
import time
from itertools import count

from leakcheck._spi import InputError, counted, printable
from mpool._tools.common.terminal import ProgressBar, say, say_indented
from mpool._tools.scenario.commands.replay_command import add_common_arguments
from mpool._tools.scenario.parse.language import Step
from mpool._tools.scenario.parse.lint import Outline
from mpool._tools.scenario.parse.parser import parse, unparse, with_option
from mpool._tools.scenario.parse.source import Mistake, lines_of
from mpool._tools.scenario.run import files
from mpool._tools.scenario.run.cases import MAX_STEPS, Cases
from mpool._tools.scenario.run.explorer import Explorer, Violation
from mpool._tools.scenario.run.runner import prepare
from mpool._tools.scenario.run.shrink import shrink
from mpool._tools.scenario.steps.backends import NO_BACKEND, is_library, is_users_own, name_of_backend
from mpool._tools.scenario.steps.machine import Conditions

_MAX_RUNS = 20_000
_LONGEST_COUNT = 10**15


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="a scenario; its expectations are ignored")
    add_common_arguments(parser)
    add(
        "--max-runs",
        type=_positive,
        default=_MAX_RUNS,
        metavar="N",
        help=f"past this many, run a sample (default: {_MAX_RUNS})",
    )
    add("--seed", type=int, default=0, metavar="N", help="of the sample (default: 0)")
    add(
        "--output",
        metavar="FILE",
        help="where the smallest failing case goes (default: NAME.failing.scn, here)",
    )


def _read(path: str) -> Cases:
    outline = Outline(parse(lines_of(path)))
    if outline.steps > MAX_STEPS:
        raise InputError(f"it runs {outline.steps:,} steps, and the limit for exploring is {MAX_STEPS:,}")
    return Cases(list(parse(lines_of(path))), outline)


def _coverage(explorer: Explorer) -> str:
    total, steps = explorer.cases.count_orders(), counted(len(explorer.cases.teardown), "teardown step")
    if explorer.is_sample:
        of = f"{total:,}" if total < _LONGEST_COUNT else f"more than {_LONGEST_COUNT:,}"
        return f"a sample (seed {explorer.seed}): {explorer.orders:,} of the {of} orders of {steps}"
    return f"every order: {counted(total, 'order')} of {steps}"


def _moved(step: Step, source: str, destination: str) -> Step:
    """Returns the step as it must read in another file, since a library's path is relative to the file's folder."""
    step = step._replace(body=tuple(_moved(inner, source, destination) for inner in step.body))
    library = step.options.get("backend", "")
    if not is_library(library) or os.path.isabs(library):
        return step
    old, new = (os.path.realpath(os.path.dirname(path)) for path in (source, destination))
    if old == new:
        return step
    return with_option(step, "backend", os.path.join(os.path.relpath(old, new), library.removeprefix("./")))


def _with_backend(step: Step, backend: str, destination: str) -> Step:
    """Writes the command's `--backend` into a step that used it. Without it, the file would pass as a test."""
    if step.name != "transport" or "backend" in step.options or name_of_backend(step, backend) != backend:
        return step
    if is_library(backend) and not os.path.isabs(backend):
        folder = os.path.realpath(os.path.dirname(destination))
        backend = os.path.join(".", os.path.relpath(backend, folder))
    return with_option(step, "backend", backend)


def _write(violation: Violation, source: str, output: str | None, backend: str) -> str:
    """Returns the path. Unless one was asked for, no file is overwritten."""
    headline = violation.outcome.message.partition("\n")[0]
    comments = [f"Found by exploring {os.path.basename(source)}: {headline}"[:1000]]
    comments += [f"Replay it with --backend {backend}"] * (
        backend != NO_BACKEND and not is_users_own(backend)
    )
    stem = os.path.splitext(os.path.basename(source))[0]
    names = (f"{stem}.failing{f'-{number}' * (number > 1)}{files.SUFFIX}" for number in count(1))
    path = output or next(name for name in names if not os.path.lexists(name))
    lines = [f"# {printable(each)}" for each in comments]
    steps = [_moved(step, source, path) for step in parse(violation.lines)]
    if is_users_own(backend):
        steps = [_with_backend(step, backend, path) for step in steps]
    lines += [line for step in steps for line in unparse(step)]
    files.write(path, "".join(f"{line}\n" for line in lines))
    return path


def run(arguments: argparse.Namespace) -> int:
    file, *others = files.find([arguments.file], shipped=arguments.shipped)
    if others or not file.was_named:
        raise InputError(f"{arguments.file} is a folder. Name one scenario")
    if arguments.output and os.path.realpath(arguments.output) == os.path.realpath(file.path):
        raise InputError("--output names the scenario itself, which would be overwritten")
    try:
        cases = _read(file.path)
    except Mistake as mistake:
        raise InputError(f"{file.path}:{mistake.line}: {mistake}") from None
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from None
    conditions = Conditions(prepare(arguments.backend, arguments.timeout))
    explorer = Explorer(file.path, cases, conditions, arguments.timeout, arguments.max_runs, arguments.seed)
    started = time.monotonic()
    with ProgressBar(file.title) as bar:
        violation = explorer.explore(lambda: bar.show(explorer.runs, explorer.expected_runs))
    if violation is None:
        say(f"Explored {_coverage(explorer)}, with a fault at each device call in turn")
        runs = f"{counted(explorer.runs, 'run')} ({len(explorer.distinct):,} distinct)"
        say("PASS", f"{runs} in {time.monotonic() - started:.1f} s, and no violation")
        say_indented(
            "Mistakes that the steps themselves make are accepted here. `mpool replay` judges those."
        )
        if explorer.backends <= {NO_BACKEND}:
            say_indented("Every transport was simulated. To explore your own, name it with --backend.")
        return 0
    if violation.outcome.verdict == "SKIP":
        say("SKIP", f"{file.title}: {violation.outcome.message}")
        return 0
    if violation.outcome.verdict == "ERROR":
        raise InputError(f"{file.path}: {violation.outcome.message}")
    smallest = shrink(violation, explorer.run_alone)
    say("FAIL", f"a violation, after {counted(explorer.runs, 'run')} without one")
    say_indented(smallest.outcome.message)
    steps = counted(len(smallest.lines), "step")
    say(f"The smallest failing case has {steps}, down from {len(violation.lines)}:")
    say_indented("\n".join(smallest.lines))
    say(f"It is in {_write(smallest, file.path, arguments.output, conditions.backend)}")
    return 1
