"""Compiled code stands in for some methods, but never for one that the program has replaced."""

import sys

import numpy
import pytest

import btl
import mpool
from memory import simulated
from support import PAGE


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("way", ["plain", "wraps", "patch"])
def test_a_wrapper_on_register_stays_and_is_called(program, way, when):
    program("wrapped_register", way, when)


def read_only(array):
    array.flags.writeable = False
    return array


def writable_view_of_a_read_only_base():
    view = (base := numpy.ones(4 * PAGE))[8:64]
    read_only(base)
    return view


def emptied(tensor):
    tensor.untyped_storage().resize_(8)
    return tensor


# Each is made with `torch` and `pool` at hand. The flag says whether a hit on it is served without Python.
OBJECTS = {
    "tensor": ("torch.ones(64, 64)", "", True),
    "scalar": ("torch.ones(())", "", True),
    "bfloat16 slice": ("torch.ones(64, 64, dtype=torch.bfloat16)[3:9]", "", True),
    "booleans": ("torch.ones(PAGE, dtype=torch.bool)[5:]", "", True),
    "complex": ("torch.ones(PAGE, dtype=torch.complex128)", "", True),
    "parameter": ("torch.nn.Parameter(torch.ones(PAGE))", "", True),
    "size-one axis": ("torch.ones(64, 64)[5:6, 3:9]", "", True),
    "strided tensor": ("torch.ones(64, 640)[2:, 64:128]", "whole=True", True),
    "expanded tensor": ("torch.ones(PAGE)[7:9].expand(5, 2)", "whole=True", True),
    "keywords": ("torch.ones(PAGE)", "access=btl.Access.REMOTE_READ, label='kv', whole=False", True),
    "strided array": ("numpy.ones((64, 640))[2:, 128:64:-1]", "whole=True", True),
    "read-only view": ("read_only(numpy.ones(4 * PAGE)[8:64])", "whole=True", True),
    "block": ("pool.alloc(100, permanent=True)", "", True),
    "transposed": ("torch.ones(64, 32).t()", "", False),
    "read-only base": ("writable_view_of_a_read_only_base()", "whole=True", False),
    "view of bytes": ("numpy.frombuffer(bytearray(9999), 'u1')[5:50]", "whole=True", False),
    "strided, not whole": ("torch.ones(64, 64)[:, :3]", "", False),
    "empty tensor": ("torch.ones(0, 4)", "whole=True", False),
    "meta": ("torch.ones(64, device='meta')", "", False),
    "sparse": ("torch.sparse_coo_tensor([[0]], [1.0], (8,), check_invariants=True)", "", False),
    "shrunk storage": ("emptied(torch.ones(PAGE))", "", False),
}


@pytest.mark.parametrize("cache", ["manual", "owner"])
@pytest.mark.parametrize("name", OBJECTS)
def test_compiled_register_agrees_with_python(start, cache, name):
    source, keywords, is_compiled = OBJECTS[name]
    names = {
        **globals(),
        "btl": btl,
        "numpy": numpy,
        "PAGE": PAGE,
        "pool": start(simulated(), cache=cache).pool(),
    }
    if "torch" in source:
        names["torch"] = pytest.importorskip("torch")
    value, pool, entered = eval(source, names), names["pool"], []
    options = eval(f"dict({keywords})", names)

    def outcome(pool, **more):
        try:
            with pool.register(value, **options, **more) as held:
                return held.address, held.nbytes, [segment[:2] for segment in held.segments]
        except ValueError as error:
            return str(error)

    def hit():
        with pool.register(value, **options) as held:
            return held.key

    expected = outcome(pool, granule=None)  # Compiled code leaves this keyword to Python.
    assert outcome(pool) == expected
    if name != "block":
        assert outcome(start(simulated("other"), cache=cache).pool()) == expected  # As a miss.
    if is_compiled:
        misses = pool.stats().misses
        try:
            for profile in (
                None,
                lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name),
            ):
                sys.setprofile(profile)  # The first round has the call site recorded.
                hit()
        finally:
            sys.setprofile(None)
        assert (entered, pool.stats().misses) == (["hit"], misses)


def test_a_blocks_remembered_key_ends_with_the_block_and_with_its_transport(start):
    runtime = start(simulated(), simulated("other"))
    first, second = (runtime.pool("sim:0").alloc(64) for _ in range(2))
    assert first.key == first.key == second.key == first.keys["sim:0"]
    first.free()
    with pytest.raises(mpool.InvalidFreeError):
        _ = first.key
    runtime.unload("sim")
    with pytest.raises(mpool.TransportGoneError):
        _ = second.key
    second.free()
