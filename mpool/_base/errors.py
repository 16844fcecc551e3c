"""What mpool raises."""


class MpoolError(Exception):
    """The base of all of mpool's own errors."""


class InvalidFreeError(MpoolError):
    """A second, interior or foreign free, or a use of a freed block. Nothing was changed."""


class InvalidReleaseError(MpoolError):
    """A second release, or a use of a released registration."""


class RegistrationError(MpoolError):
    """Memory could not be registered. `status` is an errno or the transport's own code, or else `None`."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class LimitError(RegistrationError):
    """A limit of the settings, of the device or of the kernel is reached, and nothing idle is left to give back."""


class TransportGoneError(MpoolError):
    """The transport was unloaded, so its keys are revoked and nothing can be registered with it."""


class FinalizedError(MpoolError):
    """The runtime was finalized."""


class UnknownNameError(MpoolError, KeyError):
    """The runtime has no pool, component or module of that name."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the message in quotes.
