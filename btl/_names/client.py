"""The name service's client."""

import encodings.idna  # noqa: F401 (a socket would import it at first use, which may follow a change of user)
import errno
import os
import socket
import time
from typing import SupportsBytes

from btl._core.errors import TransportError, checked_timeout
from btl._names import protocol
from btl._names.protocol import FRAME, MAGIC, MAX_VALUE_BYTES, NONCE_BYTES, REQUEST, Job, Operation, Status

TIMEOUT_SECONDS = 30.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.001, 0.05


def _time_left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError  # A socket's own timeout never ends a reply that trickles in.
    return min(left, protocol.LONGEST_WAIT_SECONDS)


def _receive(server: socket.socket, nbytes: int, deadline: float) -> bytes:
    data = b""
    while len(data) < nbytes:
        server.settimeout(_time_left(deadline))
        if not (more := server.recv(nbytes - len(data))):
            raise ConnectionResetError(errno.ECONNRESET, "the server closed the connection")
        data += more
    return data


class NameClient:
    """Publishes and looks up a job's names. Each call waits, within its timeout, for the server to start.

    `job`, `secret`, `host` and `port` are those of the `NameServer`. A call that fails or runs out of time raises
    `TransportError`. It keeps no connection, so there is nothing to close, and any thread may use it.
    """

    def __init__(
        self, job: str | int, *, secret: str | bytes, host: str = "127.0.0.1", port: int | None = None
    ) -> None:
        self._job = Job(job, secret, host, port)
        self._server = f"the name server on {host} port {self._job.port}"

    def publish(
        self,
        name: str,
        value: bytes | bytearray | memoryview | SupportsBytes,
        *,
        timeout: float = TIMEOUT_SECONDS,
    ) -> None:
        """Sets or replaces a name's value: bytes, or something that has them, such as a `Window`."""
        if not isinstance(value, bytes | bytearray | memoryview | SupportsBytes):
            raise TypeError(f"a value is bytes or a Window, not a {type(value).__name__}")
        if len(data := bytes(value)) > MAX_VALUE_BYTES:
            raise ValueError(f"a value has at most {MAX_VALUE_BYTES} bytes, and this one has {len(data)}")
        self._ask(Operation.PUBLISH, name, data, timeout)

    def lookup(self, name: str, *, timeout: float = TIMEOUT_SECONDS) -> bytes:
        """Returns a name's value, as soon as it is published."""
        return self._ask(Operation.LOOKUP, name, b"", timeout)

    def withdraw(self, name: str, *, timeout: float = TIMEOUT_SECONDS) -> None:
        """Removes a name, if it is there."""
        self._ask(Operation.WITHDRAW, name, b"", timeout)

    def _ask(self, operation: Operation, name: str, value: bytes, timeout: float) -> bytes:
        encoded = name.encode(errors="surrogateescape") if isinstance(name, str) else b""
        if not 0 < len(encoded) <= protocol.MAX_NAME_BYTES:
            raise ValueError(f"a name is text of 1 to {protocol.MAX_NAME_BYTES} bytes, not {name!r:.80}")
        deadline, pause = time.monotonic() + checked_timeout(timeout), _FIRST_PAUSE_SECONDS
        obstacle = "it did not answer"
        while time.monotonic() < deadline:
            request = REQUEST.pack(os.urandom(NONCE_BYTES), operation, len(encoded)) + encoded + value
            try:
                status, answer = self._exchange(request, deadline)
            except TimeoutError:
                continue
            except OSError as error:
                obstacle = error.strerror or str(error)
            else:
                if status == Status.OK:
                    return answer
                if status != Status.MISSING:
                    raise TransportError(f"{self._server} is full: withdraw some names", status=errno.ENOSPC)
                obstacle = "no one published it"
            time.sleep(max(min(pause, deadline - time.monotonic()), 0))
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        raise TransportError(
            f"the {operation.name.lower()} of {name!r} at {self._server} timed out after {timeout:g} s: {obstacle}",
            status=errno.ETIMEDOUT,
        )

    def _exchange(self, request: bytes, deadline: float) -> tuple[int, bytes]:
        with socket.create_connection((self._job.host, self._job.port), _time_left(deadline)) as server:
            greeting = _receive(server, len(MAGIC) + NONCE_BYTES, deadline)
            if not greeting.startswith(MAGIC):
                raise TransportError(
                    f"{self._server} is some other program. Give the job another `port`.", status=errno.EPROTO
                )
            frame = self._job.frame(greeting, request)
            server.sendall(frame, socket.MSG_NOSIGNAL)
            size, signature = FRAME.unpack(_receive(server, FRAME.size, deadline))
            body = _receive(server, size, deadline) if size <= protocol.MAX_BODY_BYTES else b""
        if not (body and self._job.is_signed(FRAME.unpack_from(frame)[1], body, signature)):
            raise TransportError(f"{self._server} has another job id or secret", status=errno.EACCES)
        return body[0], body[1:]
