"""The shipped transports under limits, filters and interrupts."""

import contextlib
import errno
import itertools
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from btl import _ring
from btl._registry import make
from support import PAGE, KiB, MiB, run_python, status_bytes

PRELUDE = """
import btl, ctypes, mmap, os, resource, struct, sys
component = btl.find(sys.argv[1])
memory = mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_NOHUGEPAGE)
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))

def become_a_user(limit):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    if os.geteuid() == 0:
        # A user of its own, because io_uring's count is shared by a user's processes.
        os.setuid(3_000_000 + os.getpid())

def filter_system_call(number, error):
    LOAD, EQUALS, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(LOAD, 0, 0, 0), (EQUALS, 0, 1, number), (RETURN, 0, 0, FAIL | error), (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, NO_NEW_PRIVS, SECCOMP = ctypes.CDLL(None).prctl, 38, 22
    assert prctl(NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(SECCOMP, 2, struct.pack("HP", len(steps), ctypes.addressof(code))) == 0

def attempt(call, *arguments):
    try:
        return call(*arguments)
    except btl.TransportError as error:
        print(type(error).__name__, error.status, error)
"""


def in_child(transport, source):
    result = run_python(PRELUDE + textwrap.dedent(source), transport)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("limit", [64 * KiB, 8 * MiB])
@pytest.mark.parametrize("transport", ["uring", "mlock"])
def test_an_ordinary_users_limit_is_exhaustion(transport, limit):
    output = in_child(
        transport,
        f"""
        become_a_user({limit})
        (device,) = component.open()
        device.register(btl.Request(address, {limit * 3 // 4}, 1))
        attempt(device.register, btl.Request(address + {limit}, {limit // 2}, 1))
        """,
    )
    assert output.startswith(f"ExhaustedError {errno.ENOMEM}")
    assert f"RLIMIT_MEMLOCK is {limit // KiB} KiB" in output


@pytest.mark.parametrize(("transport", "status"), [("uring", errno.ENOMEM), ("mlock", errno.EPERM)])
def test_a_limit_of_zero_is_named(transport, status):
    # Only some kernels count the ring itself, so uring fails at one step or the other.
    source = "become_a_user(0); attempt(lambda: component.open()[0].register(btl.Request(address, 4096, 1)))"
    output = in_child(transport, source)
    assert int(output.split()[1]) == status
    assert "RLIMIT_MEMLOCK is 0 KiB" in output and "ulimit -l" in output


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        (f"filter_system_call(425, {errno.EPERM})", "seccomp"),
        (f"filter_system_call(427, {errno.ENOSYS})", "seccomp"),
        (f"filter_system_call(427, {errno.EINVAL})", "need 5.19"),
        ("resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))", "ulimit -n"),
    ],
)
def test_an_unavailable_ring_says_why_and_leaves_no_descriptor(obstacle, cause):
    source = f"{obstacle}; attempt(component.open); assert not os.path.lexists('/proc/self/fd/3')"
    output = in_child("uring", source)
    assert output.startswith("UnavailableError") and cause in output and "mlock transport" in output


def test_the_sysctl_is_blamed_when_it_is_set(monkeypatch):
    monkeypatch.setattr(_ring, "_disabled_by_sysctl", lambda: True)
    assert "kernel.io_uring_disabled" in str(_ring._unavailable("io_uring_setup", errno.EPERM))


def test_a_forked_child_counts_its_own_locks():
    output = in_child(
        "mlock",
        """
        request = btl.Request(address, 4096, 1)
        component.open()[0].register(request)
        if os.fork() == 0:
            (device,) = btl.find("mlock").open()
            device.deregister(device.register(request))
            print(open("/proc/self/status").read().split("VmLck:")[1].split()[0])
        else:
            os.wait()
        """,
    )
    assert output == "0\n"


@contextlib.contextmanager
def interrupted_at(point):
    """Raise where a signal can: as a function starts, or a builtin returns. Gives whether it was reached."""
    countdown, reached = itertools.count(point, -1), []

    def profile(frame, event, _):
        if event in ("call", "c_return") and "/btl/_" in frame.f_code.co_filename and next(countdown) == 0:
            reached.append(True)
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield reached
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("transport", ["uring", "mlock"])
def test_an_interrupt_at_any_point_leaves_no_lock_held_and_no_pin_after_close(transport, pages):
    start = status_bytes("VmLck")
    (neighbour,) = make("mlock").open()
    neighbour.register(pages.request(2, 2))
    with ThreadPoolExecutor(1) as other_thread:
        for point in itertools.count():
            (device,) = make(transport).open()
            ring = os.dup(device.fileno()) if transport == "uring" else None
            with interrupted_at(point) as reached:
                device.deregister(device.register(pages.request(1, 3)))
            other_thread.submit(device.close).result(10)
            assert status_bytes("VmLck") == start + 2 * PAGE
            if ring:
                assert f"{pages.at(1):#x}" not in Path(f"/proc/self/fdinfo/{ring}").read_text()
                os.close(ring)
            if not reached:
                break
    neighbour.close()
    assert point > 10 and status_bytes("VmLck") == start
