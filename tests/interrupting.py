"""Raises KeyboardInterrupt at one of the points where the interpreter would run a signal handler."""

import itertools
import sys


def interrupted(point, work, folders=("/mpool/_", "/btl/_"), by=None):
    """Returns whether `work` got as far as that point. Only the points in those folders count.

    by: a function to call there instead, as a handler that raises nothing or a switch of threads would.
    """
    seen = itertools.count()

    def profile(frame, event, argument):
        is_ours = any(folder in frame.f_code.co_filename for folder in folders)
        if event in ("call", "c_return") and is_ours and next(seen) == point:
            if not by:
                raise KeyboardInterrupt
            by()

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(seen) > point
