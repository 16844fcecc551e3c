"""Each misuse of a block: its message, and that the pool works on afterwards."""

import ctypes
import os
import re

import pytest

import mpool
from memory import counting, simulated
from support import MiB


def allocate(owner, nbytes=100):
    return owner.alloc(nbytes)


def release(block):
    block.free()


def outline(text):
    """The lines of an error, with each stack as its innermost function."""
    lines = [re.sub(r"at 0x\w+: (\S+) .*", r"at \1", line.strip()) for line in str(text).splitlines()]
    return [re.sub(r"0x\w+", "X", re.sub(r"at test_\w+", "at test", line)) for line in lines]


@pytest.fixture(params=[False, True], ids=["plain", "checking"])
def runtime(start, request):
    runtime = start(simulated("a"), simulated("b"), checking=request.param)
    yield runtime
    if runtime.pool("a:0").state != "closed":
        with runtime.alloc(100) as one, runtime.alloc(100) as other:
            assert one.address != other.address
        report = runtime.finalize()
        assert not report.leaks and {error.kind for error in report.errors} == {"invalid-free"}


def refused(free, *arguments):
    with pytest.raises(mpool.InvalidFreeError) as raised:
        free(*arguments)
    return outline(raised.value)


INVALID = ["Invalid free() / delete / delete[] / realloc()", "at refused"]
FREED = [
    "Address X is 0 bytes inside a block of size 100 free'd",
    "at release",
    "Block was alloc'd at",
    "at allocate",
]


def test_double_free(runtime):
    release(block := allocate(runtime))
    with allocate(runtime) as successor:
        assert refused(block.free) == refused(runtime.free, block) == INVALID + FREED
        successor.view()


def test_double_free_by_address(runtime):
    address = (block := allocate(runtime)).address
    release(block)
    unknown = ["Address X is in no live block of the runtime: it was free'd already, or never alloc'd"]
    assert refused(runtime.free, address) == INVALID + (
        FREED if runtime._context.settings.checking else unknown
    )


@pytest.mark.parametrize("nbytes", [100, MiB])
def test_interior_free(runtime, nbytes):
    block = allocate(runtime, nbytes)
    inside = f"Address X is {nbytes - 1:,} bytes inside a block of size {nbytes:,} alloc'd"
    assert refused(runtime.free, block.address + nbytes - 1) == [*INVALID, inside, "at allocate"]
    runtime.free(block.address)


@pytest.mark.parametrize("address", [0, -1, id(None), 2**70], ids=["null", "negative", "object", "huge"])
def test_foreign_free(runtime, address):
    assert refused(runtime.free, address)[2].endswith("is not stack'd, malloc'd or (recently) free'd")


def test_wrong_pool_free(runtime, start):
    with allocate(runtime.pool("a:0")) as block, allocate(start(counting())) as stranger:
        mismatched = ["Mismatched free() / delete / delete []", "at refused"]
        assert refused(runtime.pool("b:0").free, block) == [
            *mismatched,
            "Address X belongs to a:0, not to b:0",
            "at allocate",
        ]
        assert "of another runtime" in refused(runtime.free, stranger.address)[2]
        runtime.pool("a:0").free(block.address)


def test_the_second_free_after_finalize(runtime):
    block = allocate(runtime)
    runtime.finalize()
    release(block)
    assert refused(block.free) == INVALID + FREED


def errors_of(runtime):
    [error] = runtime.finalize().errors
    return error.kind, outline(
        str(runtime.finalize()).partition("HEAP")[0].replace(f"=={os.getpid()}==", "")
    )[:-1]


@pytest.mark.parametrize("noticed", ["reuse", "check", "finalize"])
@pytest.mark.parametrize("through", ["view", "address"])
def test_write_after_free(start, through, noticed):
    runtime = start(counting(), checking=True, quarantine_bytes=1024)
    block = allocate(runtime)
    target = block.view() if through == "view" else (ctypes.c_char * 100).from_address(block.address)
    release(block)
    target[8:12] = b"late"
    del target
    if noticed == "reuse":
        for _ in range(10):
            allocate(runtime).free()
        assert runtime.check_blocks() == 0 and runtime.stats().quarantined_bytes <= 1024
    assert noticed != "check" or (runtime.check_blocks(), runtime.check_blocks()) == (1, 0)
    kind, lines = errors_of(runtime)
    assert (kind, lines[0], lines[2:6]) == (
        "invalid-write",
        "Invalid write of size 4",
        [FREED[0].replace(" 0 ", " 8 "), *FREED[1:]],
    )


@pytest.mark.parametrize(
    ("offset", "place"), [(0, "0 bytes after"), (63, "63 bytes after"), (None, "1 bytes before")]
)
@pytest.mark.parametrize("nbytes", [100, MiB])
def test_overrun(start, nbytes, offset, place):
    runtime = start(counting(), checking=True)
    block = allocate(runtime, nbytes)
    ctypes.memset(block.address + (-1 if offset is None else nbytes + offset), 0, 1)
    release(block)
    allocate(runtime).free()
    where = f"Address X is {place} a block of size {nbytes:,} alloc'd"
    assert errors_of(runtime)[1][:4] == ["Invalid write of size 1", "at release", where, "at allocate"]


def test_a_transfer_under_a_registration_may_outlast_the_free(start):
    runtime = start(counting(), checking=True)
    block = allocate(runtime)
    view = block.view()
    view[:4] = b"sent"
    with runtime.pool().register(view):
        block.free()
        assert view[:4] == b"sent"
        view[:4] = b"came"
    del view
    assert runtime.finalize().ok
