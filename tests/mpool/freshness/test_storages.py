"""torch's storages and subclasses."""

import inspect
import pickle
import threading
from concurrent.futures import Future

import numpy
import pytest

from memory import counting, is_mapped, simulated
from support import MiB

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.extended


def test_a_released_tensor_of_a_heap_can_be_shared(start, sim):
    pool = start(sim).pool()
    with pool.heap(torch.zeros(MiB)) as heap:
        tensor = heap.empty(4096, torch.float32).fill_(1)
        with pool.register(tensor), pytest.raises(BufferError):
            tensor.share_memory_()
        assert tensor.share_memory_().is_shared() and tensor.sum() == 4096


def test_sharing_waits_for_a_transfer_that_a_release_named(start, sim):
    pool, tensor, future = start(sim).pool(), torch.ones(4096), Future()
    pool.register(tensor).release(after=future)
    threading.Timer(0.05, future.set_result, [None]).start()
    assert tensor.share_memory_().is_shared() and future.done()


def test_a_shadowed_method_looks_like_the_original(start, sim):
    storage = torch.ones(4096).untyped_storage()
    start(sim).pool().register(storage).release()
    assert not vars(storage) and storage.resize_.__self__ is storage
    for name in ("resize_", "_share_fd_cpu_", "_share_filename_cpu_"):
        method = getattr(storage, name)
        assert (method.__name__, method.__doc__) == (name, inspect.unwrap(method).__doc__)


@pytest.mark.parametrize("side", ["its own", "the other's"])
def test_a_swap_counts_as_a_move(start, side):
    pool, tensor = start(counting(), cache="owner").pool(), torch.ones(4096)
    ours, other = tensor.untyped_storage(), torch.ones(4096).untyped_storage()
    first, second = (ours, other) if side == "its own" else (other, ours)
    with pool.register(tensor) as registration, pytest.raises(BufferError):
        key = registration.key
        first._swap_data_ptr_(second)
    first._swap_data_ptr_(second)
    assert pool.stats().invalidations == 1
    first._swap_data_ptr_(second)  # Its address is the old one again, and its pages need not be.
    with pool.register(tensor) as registration:
        assert registration.key != key


def test_a_resize_to_an_address_counts_as_a_move(start):
    pool, tensor = start(counting(), cache="owner").pool(), torch.ones(4096)
    with pool.register(tensor), pytest.raises(BufferError):
        tensor.untyped_storage()._resize_with_addr_(tensor.nbytes, tensor.data_ptr())


def a_fake_tensor():
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():
        return torch.ones(4096)


class Wrapper(torch.Tensor):
    """It has no memory of its own, as a DTensor has none."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4, 4096), strides=(4096, 1), storage_offset=4096)

    @classmethod
    def __torch_dispatch__(cls, *arguments, **keywords):
        raise NotImplementedError


class Distributed(Wrapper):
    def to_local(self):
        return torch.ones(4096)


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (a_fake_tensor, "a plain tensor"),
        (Wrapper, "a plain tensor"),
        (Distributed, r"\.to_local\(\)"),
        (lambda: torch._efficientzerotensor(4096), "a plain tensor"),
    ],
)
def test_a_tensor_with_no_memory_is_refused(start, sim, make, remedy):
    pool = start(sim).pool()
    pool.register(torch.ones(8), cache="off").release()  # From here on the kernels read tensors too.
    for register in (pool.register, lambda tensor: pool.register_many([tensor])):
        with pytest.raises(ValueError, match=f"no memory of its own.*{remedy}"):
            register(make())
    assert sim.registers == 1


def test_a_lazy_clone_is_registered_in_memory_of_its_own(start, sim):
    pool, original = start(sim).pool(), torch.ones(4096)
    pool.register(original).release()
    clone = torch._lazy_clone(original)
    with pool.register(clone) as registration:
        clone += 1
        assert registration.address == clone.data_ptr() != original.data_ptr()


@pytest.mark.parametrize("nbytes", [1000, 40 * MiB])
@pytest.mark.parametrize("how", ["resize_", "out=", "compiled"])
def test_a_tensor_that_torch_moves_leaves_no_region_at_its_old_address(start, how, nbytes):
    sim = simulated(by_address=True, threading="concurrent")
    pool, tensor = start(sim).pool(), torch.empty(nbytes, dtype=torch.uint8)
    pool.register(tensor).release()
    address = tensor.data_ptr()
    if how == "resize_":
        tensor.resize_(2 * nbytes)
    elif how == "out=":
        torch.zeros(2 * nbytes, dtype=torch.uint8, out=tensor.resize_(0))
    else:
        torch.ops.inductor.resize_storage_bytes_(tensor, 0)
    assert sim.use("0", address, nbytes) is None and sim.deregisters == 1


def test_a_held_tensor_that_grows_keeps_its_old_memory_until_release(start):
    runtime = start(simulated(by_address=True))
    tensor = torch.empty(40 * MiB, dtype=torch.uint8)
    with runtime.pool().register(tensor) as held:
        tensor.resize_(80 * MiB)
        assert is_mapped(held.address)
    assert not is_mapped(held.address)
    assert [error.kind for error in runtime.finalize().errors] == ["unmapped-while-held"]


def test_a_guarded_storage_behaves_as_any_other(start):
    pool, tensor = start(counting(by_address=True)).pool(), torch.ones(40 * MiB, dtype=torch.uint8)
    pool.register(tensor).release()
    address, clone = tensor.data_ptr(), torch._lazy_clone(tensor)
    assert not tensor.is_shared() and pickle.loads(pickle.dumps(tensor[:4].clone())).sum() == 4
    del tensor
    assert clone[-1] == 1
    del clone
    assert not is_mapped(address)


@pytest.mark.parametrize("settings", [{}, {"cache": "owner"}, {"monitor": "off"}], ids=str)
def test_windows_of_one_array_are_served_together(start, settings):
    sim, array = simulated(by_address=True, threading="concurrent"), numpy.zeros((8, 4096))
    pool, first, second = (
        start(sim, **settings).pool(),
        torch.from_numpy(array[:4]),
        torch.from_numpy(array[2:6]),
    )
    with (
        pool.register(first) as one,
        pool.register(second) as other,
        pool.register_many([array[5:]]) as third,
    ):
        assert one.key == other.key == third.keys[0] == pool.pin(second).key
        assert (other.offset, sim.registers) == (2 * 8 * 4096, 1)
        assert sim.use("0", other.address, other.nbytes)
        with pytest.raises(BufferError):
            first.share_memory_()
    del first, second, array
    assert not sim.live
