"""Hostile surroundings: each works, or gives a message that names the cause, and leaves nothing pinned."""

import os
import textwrap

import pytest

from support import KiB, MiB, run_python

PRELUDE = """
import ctypes, errno, os, resource, struct, sys, btl, numpy, mpool
import btl._transports.mlock.device, btl._transports.uring.device
import difflib, leakcheck._report.text, mpool._tools.info  # Another user may not be able to read them.
from memory import *
from support import status_bytes
with mpool.Runtime([], report=str) as warm_up:
    warm_up.alloc(1).view()

def block_system_call(number):
    LOAD, EQUALS, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    steps = [(LOAD, 0, 0, 0), (EQUALS, 0, 1, number), (RETURN, 0, 0, FAIL | errno.EPERM), (RETURN, 0, 0, ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code))) == 0

def work(*transports):
    try:
        with mpool.Runtime(*transports) as runtime:
            pool, array = runtime.pool(), numpy.ones(1000, "uint8")
            with runtime.alloc(100) as block:
                for _ in range(2):
                    pool.register(array).release()
            print(pool.name, pool.stats().hits)
    except (mpool.MpoolError, btl.TransportError) as error:
        print(type(error).__name__, error)
"""
NOTHING_PINNED = '\nassert status_bytes("VmLck") == 0; wait_until(lambda: status_bytes("VmPin") == 0)'
USERFAULTFD, IO_URING_SETUP = {"x86_64": 323}.get(os.uname().machine, 282), 425


@pytest.fixture
def output(child, uring, monitor):
    return lambda source: child(PRELUDE + textwrap.dedent(source) + NOTHING_PINNED).stdout


@pytest.mark.parametrize("limit", [8 * MiB, 64 * KiB])
def test_an_ordinary_users_memlock_limit(output, limit):
    assert output(f"become_unprivileged({limit}); work(); work('mlock')") == "uring:0 1\nmlock:0 0\n"


def test_a_memlock_limit_of_zero(output):
    text = output("become_unprivileged(0); work()")
    assert "RLIMIT_MEMLOCK is 0" in text and "ulimit -l" in text


def test_a_container_that_blocks_io_uring_and_userfaultfd(output):
    text = output(f"""
        block_system_call({USERFAULTFD}), work(), block_system_call({IO_URING_SETUP}), work(), work("uring")
        from mpool._tools.command import main
        main(["info", "uring,mlock"])
    """)
    assert text.startswith("uring:0 0\nmlock:0 0\nUnavailableError")
    for words in [
        "uring: unavailable",
        "mlock: available",
        "Idle regions are not kept",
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
