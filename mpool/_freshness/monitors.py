"""The `monitor` setting: which way of seeing unmaps a runtime uses."""

from typing import Protocol

from mpool._base.errors import MpoolError
from mpool._freshness import userfaultfd
from mpool._freshness.hooks import hooks_monitor
from mpool._freshness.userfaultfd import userfaultfd_monitor
from mpool._native import layout
from mpool._state.context import Context


class Monitor(Protocol):
    """A process has one of each sort, which its runtimes share."""

    kind: int  # Of the regions that rely on it.

    def enlist(self, user: Context, table: layout.Cache) -> bool:
        """Starts it at first need, unless the user's cache has closed. Returns whether it runs."""

    def watch(self, user: Context, start: int, end: int) -> bool | None:
        """Whether it will report changes to this range from now on. None if it is too busy to tell just now."""

    def dismiss(self, user: Context) -> None:
        """The last user stops it. That user's caches are closed already."""


def require_chosen_monitor(choice: str) -> None:
    """A monitor that was asked for by name must be there."""
    problem = None
    if choice == "userfaultfd":
        problem = userfaultfd.why_unavailable()
    elif choice == "hooks":
        problem = hooks_monitor().install()
    if problem:
        raise MpoolError(f"monitor={choice!r} is not available. {problem}.")


def enlist(user: Context, table: layout.Cache) -> Monitor | None:
    """The best monitor that the user's setting allows and that runs."""
    choice = user.settings.monitor
    if choice in ("auto", "userfaultfd") and userfaultfd_monitor().enlist(user, table):
        return userfaultfd_monitor()
    if choice in ("auto", "hooks") and hooks_monitor().enlist(user, table):
        return hooks_monitor()
    return None


def dismiss(user: Context) -> None:
    userfaultfd_monitor().dismiss(user)
    hooks_monitor().dismiss(user)
