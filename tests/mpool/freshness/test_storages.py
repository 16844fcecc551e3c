"""torch's storages and subclasses."""

import inspect
import threading
from concurrent.futures import Future

import pytest

from memory import counting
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
