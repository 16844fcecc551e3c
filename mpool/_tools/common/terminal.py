"""What the commands print: coloured on a terminal, plain elsewhere, and never steered by a user's text."""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

from leakcheck._spi import printable

if TYPE_CHECKING:
    from rich.progress import Progress

_STYLES = {"PASS": "green", "FAIL": "bold red", "ERROR": "bold red", "SKIP": "yellow", "NOTE": "yellow"}
_QUIET_SECONDS = 0.5


def say(*cells: str) -> None:
    """One line. A cell that is a verdict, such as PASS, gets its colour."""
    shown = [printable(cell) for cell in cells]
    if sys.stdout.isatty():
        from rich.console import Console
        from rich.text import Text

        line = Text("  ").join(Text(cell, _STYLES.get(cell.strip(), "")) for cell in shown)
        Console(soft_wrap=True).print(line)
    else:
        print("  ".join(shown))


def say_indented(text: str) -> None:
    for line in text.split("\n"):
        say("    ", line)


def say_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(len(printable(cell)) for cell in column) for column in zip(*rows, strict=True)]
    for row in rows:
        say(*map(str.ljust, row[:-1], widths), row[-1])


def seconds(text: str) -> float:
    """Reads the value of a --timeout option."""
    try:
        if 0 < float(text) < 1e9:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


class ProgressBar:
    """Appears on a terminal once work has lasted a moment. It has no thread, since its user forks."""

    def __init__(self, title: str, *, enabled: bool = True) -> None:
        self._title = printable(title)
        self._enabled = enabled and sys.stderr.isatty()
        self._started = time.monotonic()
        self._bar: Progress | None = None

    def show(self, done: int, total: int) -> None:
        if not self._enabled or time.monotonic() - self._started < _QUIET_SECONDS:
            return
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

            self._bar = Progress(
                TextColumn("{task.description}", markup=False),
                BarColumn(),
                MofNCompleteColumn(),
                TimeRemainingColumn(),
                console=Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._bar.add_task(self._title)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=min(done, total), total=total, refresh=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar:
            self._bar.stop()
