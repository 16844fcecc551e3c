"""The `mpool replay` command, which runs scenario files and prints a verdict for each."""

import argparse
import sys
from collections import Counter

from leakcheck._spi import InputError, Layout, printable, write
from mpool._tools.common.terminal import say, say_indented, say_table, seconds
from mpool._tools.scenario.commands import sizing
from mpool._tools.scenario.parse.lint import setting
from mpool._tools.scenario.parse.source import Mistake, lines_of
from mpool._tools.scenario.run import files
from mpool._tools.scenario.run.runner import Result, prepare, run_file
from mpool._tools.scenario.steps.backends import NO_BACKEND
from mpool._tools.scenario.steps.machine import Conditions

_SUMMARY = {"PASS": "passed", "FAIL": "failed", "SKIP": "skipped", "ERROR": "malformed"}


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--shipped", action="store_true", help="look for the names among the scenarios that ship with mpool")
    add(
        "--backend",
        default=NO_BACKEND,
        metavar="NAME",
        help="really pin, through a transport's name, module:object, a .so, or auto (uring, else mlock)",
    )
    add("--timeout", type=seconds, default=60.0, metavar="SECONDS", help="for one step (default: 60)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="*", metavar="FILE", help="a .scn file, or a folder of them")
    add_common_arguments(parser)
    add(
        "--list",
        action="store_true",
        help="list the files and what each is about; by default, the shipped ones",
    )
    add("--steps", action="store_true", help="show each step, with its calls and the states of the pools")
    add("--junit", metavar="FILE", help="also write the results as JUnit XML")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting, over the file's own")
    add(
        "--compare",
        action="append",
        default=[],
        metavar="NAME=A,B,...",
        help="print hit rate and peak pinned bytes for each value of a setting",
    )
    add("-q", "--quiet", action="store_true", help="show only what fails")


def _read_choices(option: str, given: list[str]) -> sizing.Choices:
    choices: sizing.Choices = {}
    for assignment in given:
        name, equals, texts = assignment.partition("=")
        try:
            if not equals:
                raise Mistake("write NAME=VALUE, as in max_bytes=64MiB")
            for text in texts.split(",") if option == "--compare" else [texts]:
                known, value = setting(name.strip(), text)
                choices.setdefault(known, []).append((text.strip(), value))
        except Mistake as mistake:
            raise InputError(f"{option} {assignment}: {mistake}") from None
    return choices


def _list(found: list[files.Found]) -> None:
    rows = []
    for file in found:
        try:
            first = next(lines_of(file.path), "").lstrip("\ufeff")
        except InputError as error:
            raise InputError(f"{file.path}: {error}") from None
        rows.append((file.title, first.strip("# \t\n") if first.startswith("#") else ""))
    say_table(rows)


def _show(result: Result, *, quiet: bool) -> None:
    """A file that was named gets its report shown even if it expected it. One from a folder does not."""
    outcome, went_wrong = result.outcome, result.outcome.verdict in ("FAIL", "ERROR")
    if quiet and not went_wrong:
        return
    if went_wrong or result.file.was_named:
        for warning in outcome.warnings:
            say(f"warning: {warning}")
        for findings in outcome.reports:
            write(findings, Layout(), sys.stdout)
    say(outcome.verdict, result.file.title)
    if outcome.verdict == "ERROR":
        sys.stdout.flush()
        print(printable(result.explanation()), file=sys.stderr)
    elif outcome.verdict != "PASS":
        say_indented(result.explanation() if went_wrong else outcome.message)


def _write_junit(path: str, results: list[Result]) -> None:
    from mpool._tools.scenario.commands.junit import render_junit

    if path.lower().endswith(files.SUFFIX):
        raise InputError(f"--junit {path}: that would overwrite a scenario. Give the name of an XML file")
    files.write(path, render_junit(results))


def run(arguments: argparse.Namespace) -> int:
    if arguments.junit:
        # A bad path is refused now, and an old result never passes for new.
        _write_junit(arguments.junit, [])
    if not (arguments.files or arguments.shipped or arguments.list):
        raise InputError("name a .scn file or a folder. --shipped replays the ones that come with mpool")
    found = files.find(arguments.files, shipped=arguments.shipped or not arguments.files)
    if arguments.list:
        _list(found)
        return 0
    settings = {name: chosen[-1][1] for name, chosen in _read_choices("--set", arguments.set).items()}
    choices = _read_choices("--compare", arguments.compare)
    backend = prepare(arguments.backend, arguments.timeout)
    conditions = Conditions(backend, settings, shows_steps=arguments.steps)
    results = []
    for file in found:
        if choices:
            results.append(sizing.compare(file, conditions, choices, arguments.timeout))
        else:
            results.append(run_file(file, conditions, arguments.timeout))
        _show(results[-1], quiet=arguments.quiet or (bool(choices) and results[-1].outcome.verdict == "PASS"))
    if arguments.junit:
        _write_junit(arguments.junit, results)
    verdicts = Counter(result.outcome.verdict for result in results)
    if not (arguments.quiet or choices):
        counts = ", ".join(
            f"{verdicts[verdict]} {word}" for verdict, word in _SUMMARY.items() if verdicts[verdict]
        )
        say(counts + f", pinning through {backend}" * (backend != NO_BACKEND))
    return 2 if verdicts["ERROR"] else 1 if verdicts["FAIL"] else 0
