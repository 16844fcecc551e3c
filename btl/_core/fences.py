"""What a device offers if work that nobody tells us of may still be using its memory, as on a GPU."""

from typing import Protocol

from btl._core.contract import Device


class Fence(Protocol):
    """It is passed once all the work that was queued before it has finished."""

    def is_passed(self) -> bool: ...

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it was passed. Ctrl-C ends the wait."""


class Fences(Protocol):
    can_be_polled: bool  # If not, only a wait tells that a fence was passed.

    def is_capturing(self) -> bool:
        """Whether a graph is being captured, which a fence would spoil."""

    def record(self) -> Fence | None:
        """A new fence, or None during a capture."""

    def drain(self) -> None:
        """Waits for the work that is queued now, as far as a capture allows."""

    def close(self) -> None:
        """From now on every fence counts as passed."""


def fences_of(device: Device) -> Fences | None:
    return vars(device).get("_fences")
