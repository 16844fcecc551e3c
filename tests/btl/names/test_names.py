"""The name service, on loopback."""

import contextlib
import errno
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import btl
import mpool
from btl._names import protocol, server
from btl._names.client import _receive
from driven import run_program

SECRET = "the job's own secret"


@pytest.fixture
def component():
    return btl.Simulated("fabric")


@pytest.fixture
def service(component):
    with btl.NameServer(component, "job", secret=SECRET, port=0) as running:
        yield running


@pytest.fixture
def client(service):
    return btl.NameClient("job", secret=SECRET, port=service.port)


@contextlib.contextmanager
def connected(service):
    with socket.create_connection(("127.0.0.1", service.port), timeout=30) as connection:
        yield connection, connection.recv(100)


def publication(greeting, name, value):
    body = protocol.REQUEST.pack(bytes(16), protocol.Operation.PUBLISH, len(name)) + name + value
    return protocol.Job("job", SECRET, "127.0.0.1", None).frame(greeting, body)


def fails(status, call, *arguments, match=None, **options):
    with pytest.raises(btl.TransportError, match=match) as raised:
        call(*arguments, **options)
    assert raised.value.status == status


def test_publish_replace_and_withdraw(client):
    largest = os.urandom(protocol.MAX_VALUE_BYTES)
    for name, value in [("rank/0", b"first"), ("rank/0", b""), ("é" * 127, largest)]:
        client.publish(name, value)
        assert client.lookup(name) == value
    client.withdraw("rank/0")
    client.withdraw("rank/0")
    fails(errno.ETIMEDOUT, client.lookup, "rank/0", timeout=0.3, match="no one published it")


def test_many_clients_wait_for_each_other(client):
    def swap(rank):
        client.publish(str(rank), bytes([rank]))
        return client.lookup(str((rank + 1) % 16))[0]

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(swap, range(16))) == [*range(1, 16), 0]


def test_the_port_follows_from_the_job_and_a_client_waits_for_the_server(component):
    assert (
        protocol.Job(7, SECRET, "host", None).port
        == protocol.Job("7", "another secret, as long", "x", None).port
    )
    assert len({protocol.Job(job, SECRET, "host", None).port for job in range(50)}) > 45
    job = f"test-{os.getpid()}"
    with ThreadPoolExecutor(1) as thread:
        early = thread.submit(btl.NameClient(job, secret=SECRET).publish, "early", b"bird")
        with btl.NameServer(component, job, secret=SECRET) as service:
            early.result()
            assert service._listener.getsockname() == ("127.0.0.1", service.port)
            assert btl.NameClient(job, secret=SECRET, port=service.port).lookup("early") == b"bird"
            fails(errno.EADDRINUSE, btl.NameServer, component, job, secret=SECRET, match="give `port`")


def test_closing_the_component_joins_the_thread_and_frees_the_port(component):
    before = set(threading.enumerate())
    with mpool.Runtime([component]):
        service = btl.NameServer(component, "job", secret=SECRET, port=0)
        (thread,) = set(threading.enumerate()) - before
        idle = socket.create_connection(("127.0.0.1", service.port))
        idle.recv(100)
    with idle:
        assert not thread.is_alive() and idle.recv(1) == b""
    btl.NameServer(component, "job", secret=SECRET, port=service.port).close()


@pytest.mark.parametrize(("job", "secret"), [("job", "not the job's secret"), ("another job", SECRET)])
def test_without_the_secret_nothing_is_read_or_changed(service, client, job, secret):
    client.publish("key", b"ours")
    stranger = btl.NameClient(job, secret=secret, port=service.port)
    fails(errno.EACCES, stranger.lookup, "key", match="another job id or secret")
    fails(errno.EACCES, stranger.publish, "key", b"theirs")
    fails(errno.EACCES, stranger.withdraw, "key")
    assert client.lookup("key") == b"ours"


def test_a_request_counts_only_on_its_own_connection(service, client):
    with connected(service) as (connection, greeting):
        request = publication(greeting, b"key", b"old")
        for byte in request:
            connection.sendall(bytes([byte]))
        assert connection.recv(100)[-1] == protocol.Status.OK
    client.publish("key", b"new")
    with connected(service) as (connection, _):
        connection.sendall(request)
        assert connection.recv(100) == protocol.REFUSAL
    assert client.lookup("key") == b"new"


@pytest.mark.parametrize("size", [0, protocol.MAX_BODY_BYTES + 1, (1 << 32) - 1])
def test_an_impossible_size_is_refused_before_its_body(service, size):
    with connected(service) as (connection, _):
        connection.sendall(protocol.FRAME.pack(size, b""))
        assert connection.recv(100) == protocol.REFUSAL


def test_a_slow_client_is_dropped(component):
    with (
        btl.NameServer(component, "job", secret=SECRET, port=0, timeout=0.05) as service,
        connected(service) as (connection, _),
    ):
        assert connection.recv(100) == b""


def test_idle_connections_do_not_lock_the_job_out(component, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 4)
    with contextlib.ExitStack() as stack:
        service = stack.enter_context(btl.NameServer(component, "job", secret=SECRET, port=0, timeout=600))
        idle = [stack.enter_context(connected(service))[0] for _ in range(4)]
        btl.NameClient("job", secret=SECRET, port=service.port).publish("key", b"value")
        assert idle[0].recv(1) == b""


def test_a_full_server_loses_nothing(client, monkeypatch):
    monkeypatch.setattr(server, "MAX_STORED_BYTES", 2000)
    for _ in range(3):
        client.publish("a", bytes(1000))
    fails(errno.ENOSPC, client.publish, "b", bytes(1000))
    fails(errno.ENOSPC, client.publish, "a", bytes(2000))
    assert client.lookup("a") == bytes(1000)
    client.withdraw("a")
    client.publish("b", bytes(1000))


@pytest.mark.parametrize(
    ("says", "status"),
    [
        (b"", errno.ETIMEDOUT),
        (b"HTTP/1.1 400 Bad Request\r\n", errno.EPROTO),
        (protocol.MAGIC + bytes(16) + protocol.FRAME.pack(5, b"") + b"\0fake", errno.EACCES),
        (protocol.MAGIC + bytes(16) + protocol.FRAME.pack(1 << 31, b""), errno.EACCES),
    ],
)
def test_a_client_believes_no_other_server(says, status):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as thread:
        client = btl.NameClient("job", secret=SECRET, port=listener.getsockname()[1])
        asking = thread.submit(client.lookup, "key", timeout=30 if says else 0.1)
        with listener.accept()[0] as connection:
            connection.sendall(says)
            fails(status, asking.result)


def test_bad_arguments_name_their_cause(component, client):
    for call, cause in [
        (lambda: btl.NameServer(component, "job", secret="short"), "at least 16"),
        (lambda: btl.NameServer("ofi", "job", secret=SECRET), "belongs to a component"),
        (lambda: btl.NameClient("", secret=SECRET), "job's id"),
        (lambda: btl.NameClient("job", secret=SECRET, port=70_000), "port must be"),
        (lambda: btl.NameClient("job", secret=SECRET, host=""), "host must be"),
        (lambda: client.publish("x" * 256, b""), "1 to 255 bytes"),
        (lambda: client.publish("key", bytes(protocol.MAX_VALUE_BYTES + 1)), "at most 65536"),
        (lambda: client.publish("key", 5), "bytes or a Window"),
        (lambda: client.lookup("key", timeout=0), "positive number"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()


def test_a_forked_child_neither_stops_the_server_nor_keeps_its_port():
    result = run_program("forked_name_server")
    assert result.returncode == 0, result.stderr


def test_the_longest_timeout_works(component):
    with btl.NameServer(component, "job", secret=SECRET, port=0, timeout=1e9) as service:
        client = btl.NameClient("job", secret=SECRET, port=service.port)
        client.publish("key", b"value", timeout=10)
        assert client.lookup("key", timeout=1e9) == b"value"


def test_a_reply_that_is_still_arriving_at_the_deadline_is_given_up():
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(TimeoutError):
        theirs.sendall(b"late")
        _receive(ours, 4, time.monotonic())


def test_errors_and_teardown_import_nothing():
    result = run_program("names_without_imports")
    assert result.stderr == "" and "Connection refused" in result.stdout
