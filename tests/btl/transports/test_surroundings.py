"""The shipped transports under limits, filters and interrupts."""

import contextlib
import errno
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from btl._core.registry import make
from btl._transports.uring import ring as ring_module
from driven import run_program
from support import PAGE, KiB, MiB, status_bytes


def in_child(transport, case, *numbers):
    result = run_program("confined", transport, case, *numbers)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("limit", [64 * KiB, 8 * MiB])
@pytest.mark.parametrize("transport", ["uring", "mlock"])
def test_an_ordinary_users_limit_is_exhaustion(transport, limit):
    output = in_child(transport, "pass_the_limit", limit)
    assert output.startswith(f"ExhaustedError {errno.ENOMEM}")
    assert f"RLIMIT_MEMLOCK is {limit // KiB} KiB" in output


@pytest.mark.parametrize(("transport", "status"), [("uring", errno.ENOMEM), ("mlock", errno.EPERM)])
def test_a_limit_of_zero_is_named(transport, status):
    # Only some kernels count the ring itself, so uring fails at one step or the other.
    output = in_child(transport, "register_with_no_allowance")
    assert int(output.split()[1]) == status
    assert "RLIMIT_MEMLOCK is 0 KiB" in output and "ulimit -l" in output


@pytest.mark.parametrize(
    ("obstacle", "cause"),
    [
        (("open_with_a_filter", 425, errno.EPERM), "seccomp"),
        (("open_with_a_filter", 427, errno.ENOSYS), "seccomp"),
        (("open_with_a_filter", 427, errno.EINVAL), "need 5.19"),
        (("open_with_no_descriptor_left",), "ulimit -n"),
    ],
)
def test_an_unavailable_ring_says_why_and_leaves_no_descriptor(obstacle, cause):
    output = in_child("uring", *obstacle)
    assert output.startswith("UnavailableError") and cause in output and "mlock transport" in output


def test_the_sysctl_is_blamed_when_it_is_set(monkeypatch):
    monkeypatch.setattr(ring_module, "_disabled_by_sysctl", lambda: True)
    assert "kernel.io_uring_disabled" in str(ring_module._unavailable("io_uring_setup", errno.EPERM))


def test_a_forked_child_counts_its_own_locks():
    output = in_child("mlock", "count_locks_in_a_child")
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
