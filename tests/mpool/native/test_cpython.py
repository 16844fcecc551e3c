"""What the kernels assume of the interpreter: it holds here, and where it does not, one sentence says so."""

import ctypes
import os
import sys
from types import SimpleNamespace

import pytest

import btl
import mpool
from memory import FAKE
from mpool._native import cpython
from support import PAGE, ROOT, run

FREE_THREADED = "it is free-threaded, and mpool needs the ordinary build, which has the GIL"


def test_tuples_that_a_kernel_made_hash_like_any_other(start):
    requests = []

    def register(request):
        requests.append(request)
        return btl.Key(1, 2, len(requests))

    pool = start(btl.from_functions("t", register, lambda key: None), cache="manual").pool()
    for number in (0, 1, 0):
        with pool.register_range(FAKE + number * 64 * PAGE, PAGE) as registration:
            key = registration.key
            assert type(key) is btl.Key and hash(key) == hash(tuple(key)) == hash((1, 2, number + 1))
    assert [type(request) for request in requests] == [btl.Request] * 2
    assert [hash(request) for request in requests] == [hash(tuple(request)) for request in requests]


def refusal():
    with pytest.raises(mpool.MpoolError) as refused:
        cpython.check_interpreter()
    opening = "mpool cannot run on this build of Python {}.{}: ".format(*sys.version_info)
    assert str(refused.value).startswith(opening)
    return str(refused.value).removeprefix(opening)


def test_a_build_that_says_it_is_free_threaded(monkeypatch):
    monkeypatch.setattr(sys, "abiflags", "t")
    assert refusal() == f"{FREE_THREADED}."


def test_a_larger_object_header(monkeypatch):
    monkeypatch.setattr(cpython, "object", SimpleNamespace(__basicsize__=32), raising=False)
    assert refusal() == "its objects have a header of 32 bytes, and mpool needs 16."


def test_slots_in_another_order(monkeypatch):
    class Fields(ctypes.Structure):
        _fields_ = (
            ("refcount", ctypes.c_int64),
            ("type", ctypes.c_int64),
            ("b", ctypes.c_void_p),
            ("a", ctypes.c_void_p),
        )

    monkeypatch.setattr(cpython, "_laid_out", {})
    cpython.class_laid_out_as(Fields)
    assert refusal() == "it lays out `__slots__` in a way that mpool does not know."


def test_a_tuple_whose_hash_is_elsewhere(monkeypatch):
    monkeypatch.setattr(cpython, "TUPLE_HASH_OFFSET", 16)  # That is where the length is.
    assert refusal() == "it lays out tuples in a way that mpool does not know."


def test_a_real_free_threaded_build_imports_mpool_and_refuses_a_runtime():
    python = os.environ.get("FREE_THREADED_PYTHON") or pytest.skip("FREE_THREADED_PYTHON is not set")
    source = "import mpool\ntry: mpool.Runtime([])\nexcept mpool.MpoolError as error: print(error)"
    # The objects that the import makes keep their fields clear of the header, which this build makes longer.
    source += "\nfrom mpool._freshness.owners import RAW\nimport sys\nbefore = sys.getrefcount(RAW)"
    source += "\nRAW._number = 1 << 20\nassert sys.getrefcount(RAW) == before"
    result = run([python, "-B", "-c", source], cwd=ROOT)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("mpool cannot run on") and result.stdout.endswith(f": {FREE_THREADED}.\n")
