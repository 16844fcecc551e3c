"""Raises KeyboardInterrupt at one of the points where the interpreter would run a signal handler."""

import itertools
import sys


def interrupted(point, work, folders=("/mpool/_", "/btl/_")):
    """Returns whether `work` got as far as that point. Only the points in those folders count."""
    seen = itertools.count()

    def profile(frame, event, argument):
        is_ours = any(folder in frame.f_code.co_filename for folder in folders)
        if event in ("call", "c_return") and is_ours and next(seen) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(seen) > point
