"""What a transport raises."""


class TransportError(Exception):
    """A transport refused or failed a call. `status` is a positive errno, or the transport's own code."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ExhaustedError(TransportError):
    """The device is out of something that deregistering other regions gives back."""


class UnavailableError(TransportError):
    """A transport is not there or cannot open. The message gives the reason and the remedy."""
