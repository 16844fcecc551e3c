"""The name service's server: one thread, which never blocks on a client."""

import contextlib
import errno
import os
import selectors
import socket
import threading
import time
from typing import Self

from btl._core.contract import Component
from btl._core.descriptor import Descriptor
from btl._core.errors import TransportError, checked_timeout
from btl._core.fork import forget_in_children
from btl._names import protocol
from btl._names.protocol import FRAME, REFUSAL, REQUEST, Job, Operation, Status

MAX_CONNECTIONS = 128
MAX_STORED_BYTES = 64 << 20
_ENTRY_BYTES = 256  # What an entry costs besides its name and value.
_CHECK_SECONDS = 0.5  # Nothing wakes the thread if the program closes the listener, so it looks this often.


def _close(owner: socket.socket, descriptor: Descriptor) -> None:
    owner.detach()  # The socket object would close its number even if that is no longer ours.
    descriptor.close()


class _Connection:
    def __init__(self, client: socket.socket, deadline: float) -> None:
        self.descriptor = Descriptor(client.fileno())
        self.deadline = deadline
        self.greeting = protocol.MAGIC + os.urandom(protocol.NONCE_BYTES)
        self.received = b""
        self.unsent = self.greeting
        self.is_answered = False


class NameServer:
    """Serves a job's names until `close`, or until `component` closes, which joins its thread.

    Its clients give the same `job` and `secret`. It listens on `host`, at a `port` that follows from `job` unless you
    give one, and 0 takes a free one. A client may take `timeout` seconds over its request.
    """

    def __init__(
        self,
        component: Component,
        job: str | int,
        *,
        secret: str | bytes,
        host: str = "127.0.0.1",
        port: int | None = None,
        timeout: float = 5.0,
    ) -> None:
        if not isinstance(component, Component):
            raise TypeError(
                f"a name server belongs to a component, such as btl.find('ofi'), not {component!r:.80}"
            )
        self._job, self._timeout = Job(job, secret, host, port), checked_timeout(timeout)
        # These belong to the thread. Connections are in order of age, and so of deadline.
        self._entries: dict[bytes, bytes] = {}
        self._stored_bytes = 0
        self._connections: dict[socket.socket, _Connection] = {}
        self._selector = selectors.PollSelector()
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="btl name server", daemon=True)
        self._listener = self._listen()
        self._descriptor = Descriptor(self._listener.fileno())
        try:
            self._port: int = self._listener.getsockname()[1]
            self._selector.register(self._listener, selectors.EVENT_READ)
            forget_in_children(self, self._forget)
            component.on_close(self.close)
            self._thread.start()
        except BaseException:
            self.close()
            raise

    @property
    def port(self) -> int:
        """The port that it listens on."""
        return self._port

    def _listen(self) -> socket.socket:
        host, port = self._job.host, self._job.port
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            taken = " Only one process of a job serves; if another job has this port, give `port`."
            raise TransportError(
                f"the name server cannot listen on {host} port {port}: {error.strerror}."
                + (taken if error.errno == errno.EADDRINUSE else ""),
                status=error.errno,
            ) from None
        listener.setblocking(False)
        return listener

    def _serve(self) -> None:
        try:
            while not self._is_closing:
                oldest = next(iter(self._connections.values()), None)
                patience = oldest.deadline - time.monotonic() if oldest else _CHECK_SECONDS
                events = self._selector.select(min(patience, _CHECK_SECONDS))
                if self._descriptor.fileno() < 0:
                    return _close(self._listener, self._descriptor)
                for ready, _ in events:
                    if ready.data is None:
                        self._accept()
                    elif ready.data in self._connections:
                        self._talk(ready.data)
                now = time.monotonic()
                for client in [client for client, each in self._connections.items() if each.deadline <= now]:
                    self._drop(client)
        finally:
            self._entries.clear()  # The component keeps a closed server alive.
            while self._connections:
                client, connection = self._connections.popitem()
                _close(client, connection.descriptor)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                time.sleep(0.01)  # The listener stays readable, so the loop would spin.
            return
        if len(self._connections) >= MAX_CONNECTIONS:
            # Idle connections must not lock the job out. A client that loses its turn tries again.
            self._drop(next(iter(self._connections)))
        client.setblocking(False)
        self._connections[client] = _Connection(client, time.monotonic() + self._timeout)
        self._selector.register(client, selectors.EVENT_WRITE, client)

    def _drop(self, client: socket.socket) -> None:
        self._selector.unregister(client)
        _close(client, self._connections.pop(client).descriptor)

    def _talk(self, client: socket.socket) -> None:
        connection = self._connections[client]
        if connection.descriptor.fileno() < 0:
            return self._drop(client)
        try:
            if connection.unsent:
                connection.unsent = connection.unsent[client.send(connection.unsent, socket.MSG_NOSIGNAL) :]
            elif data := client.recv(FRAME.size + protocol.MAX_BODY_BYTES - len(connection.received)):
                connection.received += data
                connection.unsent = self._reply(connection)
                connection.is_answered = bool(connection.unsent)
            else:
                return self._drop(client)
        except BlockingIOError:
            return
        except OSError:
            return self._drop(client)
        if connection.is_answered and not connection.unsent:
            return self._drop(client)
        self._selector.modify(
            client, selectors.EVENT_WRITE if connection.unsent else selectors.EVENT_READ, client
        )

    def _reply(self, connection: _Connection) -> bytes:
        """Return the reply to the connection's request, or no bytes while the request is incomplete."""
        if len(connection.received) < FRAME.size:
            return b""
        size, signature = FRAME.unpack_from(connection.received)
        if not REQUEST.size <= size <= protocol.MAX_BODY_BYTES:
            return REFUSAL
        if len(body := connection.received[FRAME.size :]) < size:
            return b""
        if not self._job.is_signed(connection.greeting, body, signature):
            return REFUSAL
        _, operation, name_bytes = REQUEST.unpack_from(body)
        value_at = REQUEST.size + name_bytes
        status, value = self._perform(operation, body[REQUEST.size : value_at], body[value_at:])
        return self._job.frame(signature, bytes([status]) + value)

    def _perform(self, operation: int, name: bytes, value: bytes) -> tuple[Status, bytes]:
        old = self._entries.get(name)
        others = self._stored_bytes - (0 if old is None else _ENTRY_BYTES + len(name) + len(old))
        match operation:
            case Operation.LOOKUP:
                return (Status.MISSING, b"") if old is None else (Status.OK, old)
            case Operation.WITHDRAW:
                self._entries.pop(name, None)
                self._stored_bytes = others
            case Operation.PUBLISH:
                if (total := others + _ENTRY_BYTES + len(name) + len(value)) > MAX_STORED_BYTES:
                    return Status.FULL, b""
                self._entries[name], self._stored_bytes = value, total
            case _:
                return Status.REFUSED, b""
        return Status.OK, b""

    def close(self) -> None:
        """Stops listening and joins the thread. A second close does nothing."""
        self._is_closing = True
        if self._descriptor.fileno() >= 0:
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)  # Wakes the thread.
        if self._thread is threading.current_thread():
            return
        if self._thread.is_alive():
            self._thread.join()
        _close(self._listener, self._descriptor)

    def _forget(self) -> None:
        # A shutdown would reach the parent's listener, and a copy left open would keep its port taken.
        _close(self._listener, self._descriptor)
        for client, connection in self._connections.items():
            _close(client, connection.descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
