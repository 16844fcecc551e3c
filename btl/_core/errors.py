"""The errors that a transport raises, and the pieces that their messages are made of."""

import difflib
import errno
import os
import resource
from collections.abc import Iterable


class TransportError(Exception):
    """A transport refused or failed a call. `status` is a positive errno, or the transport's own code."""

    def __init__(self, message: str, *, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ExhaustedError(TransportError):
    """The device is out of something that deregistering other regions gives back."""


class UnavailableError(TransportError):
    """A transport is not there or cannot open. The message gives the reason and the remedy."""


class RefusedError(TransportError):
    """The library has one status for all that an adapter refuses, so this may or may not be a lack of room."""

    may_be_exhaustion = True


def from_errno(what: str, number: int, advice: str = "", *, reason: str = "") -> TransportError:
    """Make the error "what: reason. advice". By default the reason is the system's text for the errno."""
    kind = ExhaustedError if number in (errno.ENOMEM, errno.EAGAIN, errno.ENOSPC) else TransportError
    message = f"{what}: {reason or describe_errno(number)}"
    return kind(f"{message}. {advice}" if advice else message, status=number)


def closed_error(device: str) -> TransportError:
    return TransportError(f"{device} is closed", status=errno.ENODEV)


def unknown_key_error(key: object, device: str) -> TransportError:
    return TransportError(f"{key!r} is not registered with {device}", status=errno.EINVAL)


def describe_errno(number: int) -> str:
    name = errno.errorcode.get(number)
    return f"{os.strerror(number)} ({name})" if name else f"status {number}"


def describe_memlock_limit() -> str:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return "RLIMIT_MEMLOCK is " + ("unlimited" if limit == resource.RLIM_INFINITY else f"{limit // 1024} KiB")


def checked_timeout(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not 0 < timeout <= 1e9:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r:.80}")
    return float(timeout)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest choice, or an empty string if none is near."""
    near = difflib.get_close_matches(word[:100].lower(), list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""
