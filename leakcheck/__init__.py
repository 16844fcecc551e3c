"""A leak checker for registered (pinned) memory, which speaks valgrind's options and formats."""

from leakcheck._report import LeakError, Report
from leakcheck._track import track, untrack
from leakcheck._watch import check, snapshot

__all__ = ["LeakError", "Report", "check", "snapshot", "track", "untrack"]
