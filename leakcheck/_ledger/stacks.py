"""Call stacks, as the ledger keeps them and reports show them."""

from typing import NamedTuple

DEFAULT_CALLERS = 12
MAX_CALLERS = 500


class Frame(NamedTuple):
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
