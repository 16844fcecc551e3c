"""The `monitor` setting: which ways of seeing unmaps a runtime uses. Runtimes share the process's one of each."""

from mpool._base.errors import MpoolError
from mpool._freshness import userfaultfd
from mpool._freshness.hooks import hooks_monitor

WITH_HOOKS, WITH_USERFAULTFD = ("auto", "hooks"), ("auto", "userfaultfd")


def why_unavailable(choice: str) -> str | None:
    """None if some monitor that this setting allows can run. It patches libc only if that takes hooks."""
    if choice == "hooks":
        return hooks_monitor().install()
    problem = userfaultfd.why_unavailable()
    if problem and choice == "auto":
        return hooks_monitor().install() and problem
    return problem


def require_chosen_monitor(choice: str) -> None:
    """A monitor that was asked for by name must be there."""
    if choice in ("hooks", "userfaultfd") and (problem := why_unavailable(choice)):
        raise MpoolError(f"monitor={choice!r} is not available. {problem}.")
