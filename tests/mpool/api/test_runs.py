"""`.runs`, `.offset` and `.generation`."""

import ctypes

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpool
from memory import counting
from support import PAGE, KiB


def gathered(registration):
    return b"".join(ctypes.string_at(*run) for run in registration.runs.tolist())


class Foreign:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(slices=st.tuples(st.slices(3), st.slices(4), st.slices(5)), axes=st.permutations(range(3)))
def test_runs_give_the_elements_in_order(slices, axes):
    view = numpy.arange(60, dtype="int16").reshape(3, 4, 5).copy()[slices].transpose(axes)
    if view.size:
        with mpool.Runtime([counting()], report=None) as runtime:
            for value in (view, memoryview(view), Foreign(view)):
                with runtime.pool().register(value, whole=True) as registration:
                    assert gathered(registration) == view.tobytes()
                    assert (len(registration.runs) == 1) == view.flags.c_contiguous
            assert gathered(runtime.pool().pin(view)) == view.tobytes()


@pytest.mark.extended
def test_the_runs_of_tensors(start, sim):
    torch, pool = pytest.importorskip("torch"), start(sim).pool()
    kv = torch.arange(2 * 8 * 16, dtype=torch.float32).reshape(2, 8, 16)
    for view, count in [(kv, 1), (kv[:, 3], 2), (kv[0].T, 128), (kv[0, 0].expand(3, 16), 3)]:
        with pool.register(view, whole=True) as held:
            for each in (held, pool.pin(view)):
                assert (gathered(each), len(each.runs)) == (view.contiguous().numpy().tobytes(), count)
    for view in 2 * [torch.ones(4, dtype=torch.complex64).conj(), torch._neg_view(torch.ones(4))]:
        with pytest.raises(ValueError, match="conjugate or negative"):
            _ = pool.pin(view).runs


@pytest.mark.extended
def test_a_strided_tensor_that_is_pinned_again_follows_its_storage(start, sim):
    torch, pool = pytest.importorskip("torch"), start(sim).pool()
    for kv in (torch.from_numpy(numpy.arange(256.0))[8:].view(31, 8), torch.arange(256.0).view(32, 8)):
        pins = [pool.pin(kv[:, page]) for page in (3, 5, 3)]
        assert {each.generation for each in pins} == {pool.pin(kv).generation}
        assert [gathered(each) for each in pins] == [kv[:, page].numpy().tobytes() for page in (3, 5, 3)]
    page = torch.arange(256.0).view(32, 8)[:, 3]
    before = pool.pin(page).generation
    page.untyped_storage().resize_(1 << 20)
    assert pool.pin(page).generation != before
    assert gathered(pool.pin(page)) == page.clone().numpy().tobytes()
    page.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="resized"):
        pool.pin(page)


def test_too_many_runs_are_refused(start, sim):
    view = numpy.broadcast_to(numpy.ones(1), 1 << 40)
    with start(sim).pool().register(view, whole=True) as held, pytest.raises(ValueError, match="the most is"):
        _ = held.runs


@pytest.mark.parametrize("memory", ["host", "cuda:0"])
def test_offset_and_generation(start, memory):
    pool = start(counting(memory=("host", "cuda"), max_region_bytes=64 * KiB), cache="held").pool()
    seen = set()
    for _ in range(3):
        with pool.register_range(64 * KiB + 100, 8, memory=memory) as held:
            assert (held.offset, held.runs.tolist()) == (100 % PAGE, [[64 * KiB + 100, 8]])
            assert held.segments == ((64 * KiB, PAGE, held.key),)
            assert held.segments[0].generation == held.generation
            seen.add(held.generation)
    with pool.register_range(64 * KiB, 128 * KiB, memory=memory) as long:
        seen |= {segment.generation for segment in long.segments}
        with pytest.raises(mpool.RegistrationError, match="2 segments"):
            _ = long.offset
    assert len(seen) == 5
    for name in ("offset", "generation", "runs", "segments"):
        with pytest.raises(mpool.InvalidReleaseError):
            getattr(held, name)


@pytest.mark.extended
def test_ctrl_c_while_a_tensor_is_asked_about_itself_is_not_lost(start, sim):
    torch, pool = pytest.importorskip("torch"), start(sim).pool()

    class InterruptsOnce(torch.overrides.TorchFunctionMode):
        is_armed = True

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function.__name__ == "is_neg" and self.is_armed:
                self.is_armed = False
                raise KeyboardInterrupt
            return function(*arguments, **keywords or {})

    tensor = torch.ones(1000)
    with pool.register(tensor) as held:
        assert gathered(held) == gathered(pool.pin(tensor))
        for work in (lambda: pool.pin(tensor), lambda: held.runs):
            with InterruptsOnce(), pytest.raises(KeyboardInterrupt):
                work()
