"""The `mpool` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from leakcheck._spi import InputError, status_of, tell
from mpool._base.errors import MpoolError
from mpool._base.settings import read_settings

COMMANDS = {
    "replay": (
        "mpool._tools.scenario.commands.replay_command",
        "run scenario files, and check what they expect",
    ),
    "explore": (
        "mpool._tools.scenario.commands.explore_command",
        "run a scenario's teardown in every order, with faults",
    ),
    "conform": ("mpool._tools.conform.command", "check that a transport keeps the contract"),
    "info": ("mpool._tools.info", "show the transports, limits and settings of this machine"),
}


def command_parser(name: str) -> argparse.ArgumentParser:
    module_name, summary = COMMANDS[name]
    module = importlib.import_module(module_name)
    parser = argparse.ArgumentParser(
        prog=f"mpool {name}", description=f"{summary.capitalize()}.", allow_abbrev=False
    )
    module.add_arguments(parser)
    parser.set_defaults(run=module.run)
    return parser


def _without_a_command(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="mpool", description="Tools for registered (pinned) memory.")
    parser.add_argument("--version", action="store_true", help="show the version")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    if not parser.parse_args(words).version:
        parser.error(f"name a command: {', '.join(COMMANDS)}")
    from importlib.metadata import version

    print(f"mpool {version('mpool-leakcheck')}")
    return 0


def _refuse_bad_settings() -> None:
    try:
        with warnings.catch_warnings(action="ignore"):  # The command warns when it reads them.
            read_settings({})
    except ValueError as error:
        raise InputError(str(error)) from None


def _run(name: str, words: list[str]) -> int:
    parser = command_parser(name)
    # Intermixed parsing lets options stand between files, but it loses a "--".
    arguments = parser.parse_args(words) if "--" in words else parser.parse_intermixed_args(words)
    _refuse_bad_settings()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}", parser.prog)
            status: int = arguments.run(arguments)
    except MpoolError as error:
        raise InputError(str(error)) from None
    return status


def _prepare_streams() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed when we started.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    _prepare_streams()
    try:
        if words and words[0] in COMMANDS:
            return status_of(lambda: _run(words[0], words[1:]), f"mpool {words[0]}")
        return status_of(lambda: _without_a_command(words), "mpool")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
