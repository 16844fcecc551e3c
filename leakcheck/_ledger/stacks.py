"""Call stacks, as the ledger keeps them and reports show them."""

from itertools import takewhile
from typing import NamedTuple

DEFAULT_CALLERS = 12
MAX_CALLERS = 500


class Frame(NamedTuple):
    """One call in a stack: its `function`, and its `file` and `line` if those are known."""

    function: str
    file: str = ""
    line: int = 0
    # Of native frames only.
    library: str = ""
    address: int = 0
    # The symbol, where it is not `function`: "_ZN2io3pinEi" for "io::pin(int)". The watcher's judge sets both.
    # Reports show `function`, and a suppression's `fun:` line matches either.
    mangled: str = ""


Stack = tuple[Frame, ...]


def call_site(stack: Stack) -> Frame:
    """Returns the frame that best names a stack. A native one starts inside the library that was called."""
    if not stack[0].library:
        return stack[0]
    return next((frame for frame in stack if frame.file), stack[:2][-1])


def without_pytest(stack: Stack) -> Stack:
    """Every test and fixture is called through pluggy, so whatever lies beyond that is the test runner's."""
    if not any("/_pytest/" in frame.file for frame in stack):
        return stack  # Other programs use pluggy too.
    inner = takewhile(lambda frame: "/pluggy/" not in frame.file, stack)
    return tuple(frame for frame in inner if "/_pytest/" not in frame.file) or stack[:1]
