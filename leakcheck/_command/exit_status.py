"""How both commands end: with one line and a status that means something, whatever became of their streams."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

from leakcheck._report.text import printable
from leakcheck._support.input import InputError


def tell(message: str, command: str = "leakcheck") -> None:
    with suppress(OSError):
        if sys.stderr is not None:
            print(f"{command}: {printable(message)}", file=sys.stderr)


def _discard_what_cannot_be_written() -> None:
    """Sends a broken stream to /dev/null. Python flushes again at exit, and exits with 120 if that fails."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def status_of(work: Callable[[], int], command: str = "leakcheck") -> int:
    try:
        status = work()
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except InputError as error:
        tell(str(error), command)
        return error.status
    except MemoryError as error:
        error.__traceback__ = None  # Its frames hold whatever filled the memory.
        tell("out of memory: the report or an input is too large for what this process may use", command)
        return InputError.status
    except OSError as error:
        cause = error.strerror or str(error)
        tell(f"{error.filename}: {cause}" if error.filename else cause, command)
        return InputError.status
    finally:
        _discard_what_cannot_be_written()
