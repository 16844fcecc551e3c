"""A leak checker for registered (pinned) memory, which speaks valgrind's options and formats."""

import sys as _sys

if _sys.platform != "linux":
    raise ImportError(f"leakcheck runs on Linux only, and this is {_sys.platform}.")

from leakcheck._api.checks import check, snapshot
from leakcheck._api.tracking import track, untrack
from leakcheck._report.report import LeakError, Report

__all__ = ["LeakError", "Report", "check", "snapshot", "track", "untrack"]
