"""The logger "mpool". It costs nothing to a program that has not imported `logging`, and little to one that has.

A handler is the program's own code, and takes locks of its own. So what happens under a device's lock is only noted
there, and goes to the handlers once the operation has ended.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from leakcheck._spi import Opaque
from mpool._native.cpython import immortal, remembered_levels
from mpool._native.loader import native
from mpool._state import operations
from mpool._state.fork import PerProcess

if TYPE_CHECKING:
    from logging import Logger

DEBUG, INFO, WARNING = 10, 20, 30


class Log(Opaque):
    def __init__(self) -> None:
        self._logger: Logger | None = None
        self.waiting: deque[tuple[int, str]] = deque()

    def wants(self, level: int) -> bool:
        if self._logger is None:
            # Another thread may be halfway through importing it.
            if not hasattr(logging := sys.modules.get("logging"), "getLogger"):
                return False
            self._logger = logging.getLogger("mpool")  # type: ignore[union-attr]
            if (levels := remembered_levels(self._logger)) is not None:
                native.bindings.log_levels = immortal(levels)
        return self._logger.isEnabledFor(level)

    def note(self, level: int, text: str) -> None:
        self.waiting.append((level, text))
        operations.deferred[self] = self.flush

    def info(self, text: str) -> None:
        """Call it with no lock held."""
        if self.wants(INFO):
            self.waiting.append((INFO, text))
            self.flush()

    def flush(self) -> None:
        while self.waiting:
            # A broken handler must not undo a registration or stop a teardown. And another thread may have come first.
            with contextlib.suppress(Exception):
                self._emit(*self.waiting.popleft())

    def _emit(self, level: int, text: str) -> None:
        if not (self.wants(level) or self._logger):
            # The program has no handlers, so this is what `logging` would do. Importing it could fail by now.
            sys.stderr.write(f"{text}\n")
        elif self._logger:
            self._logger.log(level, text)


@contextlib.contextmanager
def quiet_handlers() -> Iterator[None]:
    """For the exit, when a handler's stream may be closed, as pytest's is. `logging` would print a traceback."""
    settings = getattr(sys.modules.get("logging"), "__dict__", {})
    before, settings["raiseExceptions"] = settings.get("raiseExceptions"), False
    try:
        yield
    finally:
        settings["raiseExceptions"] = before


log = PerProcess(Log)
