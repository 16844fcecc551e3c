"""A block as a numpy array, a torch tensor, a buffer and through DLPack."""

import gc
import io

import numpy
import pytest

import mpool
from memory import bytes_seen_by, counting, simulated
from support import KiB

torch = pytest.importorskip("torch")

VIEWS = {
    "asarray": numpy.asarray,
    "frombuffer": lambda block: numpy.frombuffer(block, "uint8"),
    "memoryview": memoryview,
    "numpy's from_dlpack": numpy.from_dlpack,
    "tensor": lambda block: block.tensor(torch.uint8),
    "tensor's slice": lambda block: block.tensor(torch.bfloat16, (8, -1))[0].view(torch.uint8),
    "torch's frombuffer": lambda block: torch.frombuffer(block, dtype=torch.uint8),
    "torch's from_dlpack": torch.from_dlpack,
}


@pytest.mark.parametrize("way", VIEWS)
def test_a_view_has_the_blocks_bytes_and_keeps_them(start, sim, way):
    runtime = start(sim)
    block = runtime.alloc(256 * KiB)
    block.view()[:2] = b"\x05\x00"
    view = VIEWS[way](block)
    assert view[0] == 5
    block.free()
    runtime.trim()
    with runtime.alloc(256 * KiB) as other:
        other.array()[:] = 9
        assert view[0] == 5
    with pytest.raises((mpool.InvalidFreeError, RuntimeError), match=r"was freed|could not retrieve buffer"):
        VIEWS[way](block)
    del view
    runtime.trim()
    assert sim.live == []


@pytest.mark.parametrize("way", VIEWS)
def test_a_view_outlives_its_runtime(way):
    with mpool.Runtime([counting()], report=None) as runtime, runtime.alloc(256 * KiB) as block:
        block.array()[:] = 7
        view = VIEWS[way](block)
    del runtime, block
    gc.collect()
    assert view[1] == 7


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64])
def test_the_device_sees_what_a_tensor_was_given(start, uring, dtype):
    pool = start(uring).pool()
    values = torch.arange(6).reshape(2, 3).to(dtype)
    with pool.alloc(128) as block:
        tensor = block.tensor(dtype, (2, 3))
        tensor.copy_(values)
        with pool.register(tensor) as registration:
            assert (
                bytes_seen_by(pool, registration, tensor.nbytes) == values.view(torch.uint8).numpy().tobytes()
            )
            assert registration.key == block.key
        assert block.tensor(dtype).shape == (128 // dtype.itemsize,)
        assert [block.tensor(dtype, shape).shape for shape in ((), (0, 2), 3)] == [(), (0, 2), (3,)]
        del tensor


@pytest.mark.parametrize(
    ("dtype", "shape", "words"),
    [
        (torch.float64, None, "whole number"),
        (torch.uint8, (3, -1), "whole number"),
        (torch.uint8, (-1, -1), "negative"),
        (torch.bfloat16, 51, "needs 102"),
        (torch.uint8, 1.5, "must be an integer"),
        (torch.qint8, None, "plain bytes"),
        ("float32", None, "torch dtype"),
    ],
)
def test_a_tensor_that_cannot_be(start, sim, dtype, shape, words):
    with start(sim).alloc(100) as block, pytest.raises((TypeError, ValueError), match=words):
        block.tensor(dtype, shape)


def test_a_file_reads_into_a_block(start, sim):
    with start(sim).alloc(4) as block:
        assert io.BytesIO(b"pages").readinto(block) == 4 and bytes(block) == b"page"


def test_a_block_has_one_key_only_with_one_pool(start):
    runtime = start(simulated("a"), simulated("b"))
    with runtime.alloc(1) as shared, runtime.pool("b:0").alloc(1) as own:
        assert own.key == own.keys["b:0"]
        with pytest.raises(mpool.RegistrationError, match=r"2 pools.*\.keys"):
            _ = shared.key
