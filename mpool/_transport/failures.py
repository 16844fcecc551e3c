"""Reading the exceptions that a transport raises."""

import errno

import btl

_EXHAUSTION = (errno.ENOMEM, errno.EAGAIN, errno.ENOSPC)


def is_exhaustion(error: BaseException) -> bool:
    """Whether the call may succeed once something else is deregistered."""
    return isinstance(error, btl.ExhaustedError) or (
        isinstance(error, OSError) and error.errno in _EXHAUSTION
    )


def may_be_exhaustion(error: BaseException) -> bool:
    """Whether the transport cannot tell exhaustion from a real failure, as UCX on InfiniBand cannot."""
    return getattr(error, "may_be_exhaustion", False) is True


def status_of(error: BaseException) -> int | None:
    status = error.errno if isinstance(error, OSError) else getattr(error, "status", None)
    return status if isinstance(status, int) else None


def describe(error: BaseException) -> str:
    if isinstance(error, btl.TransportError):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")
