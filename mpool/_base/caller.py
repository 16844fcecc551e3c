"""Finding the program's own line, above any number of our frames."""

import sys
import warnings
from types import FrameType


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("mpool", "leakcheck")


def program_frame() -> FrameType:
    """The innermost frame that is not ours."""
    frame = sys._getframe(1)
    while frame.f_back and _is_ours(frame):
        frame = frame.f_back
    return frame


def warn(message: str) -> None:
    """A RuntimeWarning at the program's own line."""
    frame, outside, level = sys._getframe(), program_frame(), 1
    while frame is not outside and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)
