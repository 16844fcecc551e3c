"""Hostile surroundings: each works, or gives a message that names the cause, and leaves nothing pinned."""

import textwrap

import pytest

from support import TESTS, KiB, MiB, run_python

PRELUDE = f"""
import ctypes, errno, os, resource, struct, sys, btl, numpy, mpool
from memory import *
from support import status_bytes
sys.path.append({str(TESTS / "mpool/programs")!r})
from confining import IO_URING_SETUP, USERFAULTFD, block_system_call
from surroundings import work
"""
NOTHING_PINNED = '\nassert status_bytes("VmLck") == 0; wait_until(lambda: status_bytes("VmPin") == 0)'


@pytest.fixture
def output(child, uring, monitor):
    return lambda source: child(PRELUDE + textwrap.dedent(source) + NOTHING_PINNED).stdout


@pytest.mark.parametrize("limit", [8 * MiB, 64 * KiB])
def test_an_ordinary_users_memlock_limit(output, limit):
    assert output(f"become_unprivileged({limit}); work(); work('mlock')") == "uring:0 1\nmlock:0 1\n"


def test_a_memlock_limit_of_zero(output):
    text = output("become_unprivileged(0); work()")
    assert "RLIMIT_MEMLOCK is 0" in text and "ulimit -l" in text


def test_a_container_that_blocks_io_uring_and_userfaultfd(output):
    text = output("""
        block_system_call(USERFAULTFD), work(), block_system_call(IO_URING_SETUP), work(), work("uring")
        from mpool._tools.command import main
        main(["info", "uring,mlock"])
    """)
    assert text.startswith("uring:0 1\nmlock:0 1\nUnavailableError")
    for words in [
        "uring: unavailable: io_uring_setup: ",
        "mlock: available",
        "hooks: available",
        "seccomp profile that allows",
    ]:
        assert words in text


@pytest.mark.parametrize("left", range(6))
def test_few_descriptors_or_none(output, left):
    text = output(f"""
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) - 1 + {left}, limits[1]))
        work(), work("uring")
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    """)
    default, named = text.splitlines()
    assert default.startswith(("uring:0", "mlock:0")) and (
        named.startswith("uring:0") or "open files" in named
    )


def test_a_first_runtime_with_no_descriptors_names_the_cause():
    program = """
        import resource, mpool
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        mpool.Runtime()
    """
    assert "Too many open files" in run_python(program).stderr.splitlines()[-1]


def test_a_limit_on_address_space(child):
    child("""
        import resource, mpool
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        with mpool.Runtime() as runtime, runtime.alloc(1 << 20):
            bytearray(200 << 20)
    """)


@pytest.mark.parametrize("package", ["btl", "leakcheck", "mpool"])
def test_another_operating_system_gets_one_sentence(package):
    last_line = run_python(f"import sys; sys.platform = 'darwin'; import {package}").stderr.splitlines()[-1]
    assert last_line == f"ImportError: {package} runs on Linux only, and this is darwin."


@pytest.mark.untraced
@pytest.mark.parametrize("stderr", ["pipe", "terminal"])
def test_errors_reports_and_teardown_import_nothing(program, stderr):
    result = program("without_imports", stderr)
    assert "imported too late" not in result.stdout + result.stderr
    for words in ("still reachable", "__main__.reachable", "Invalid free", "could not deregister"):
        assert words in result.stdout
    assert "that it could not keep" in result.stderr
