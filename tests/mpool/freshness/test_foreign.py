"""DLPack and CUDA array objects, strided views, and lists of objects."""

import weakref

import numpy
import pytest

from btl import Access
from memory import FAKE, bytes_seen_by, calls_of, simulated
from support import PAGE


class Exporter:
    """An array of some other library."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class DeviceArray:
    def __init__(self, address, shape, strides=None, base=None, readonly=False):
        self.base = base
        self.__cuda_array_interface__ = {
            "version": 3,
            "typestr": "<f2",
            "shape": shape,
            "strides": strides,
            "data": (address, readonly),
        }


@pytest.mark.parametrize("wrap", [Exporter, OldExporter])
def test_a_dlpack_object_is_registered_in_place_and_kept_until_release(start, uring, wrap):
    pool, array = start(uring).pool(), numpy.arange(6000, dtype="uint16").reshape(60, 100)[10:].T
    address, expected, alive = array.ctypes.data, array.T.tobytes(), weakref.ref(array)
    exporter = wrap(array)
    with pool.register(exporter) as registration:
        del array, exporter.array
        assert (registration.address, registration.nbytes) == (address, 10_000)
        assert alive() is not None and bytes_seen_by(pool, registration, 10_000) == expected
    assert alive() is None


def test_a_device_array_is_kept_for_its_base(start):
    sim = simulated(memory=("host", "cuda"), threading="serialized")
    pool, base = start(sim, cache="owner").pool(), DeviceArray(FAKE, (8, PAGE))
    for row in range(8):
        with pool.register(
            DeviceArray(FAKE + 2 * PAGE * row, (PAGE,), base=base), whole=True
        ) as registration:
            assert (registration.address, registration.nbytes) == (FAKE + 2 * PAGE * row, 2 * PAGE)
    assert [(region.memory, region.nbytes) for region in sim.live] == [("cuda:0", 16 * PAGE)]
    del base
    assert (sim.live, sim.registers) == ([], 1)
    with pool.register(DeviceArray(FAKE, (8,), readonly=True)):
        assert sim.live[0].access == Access.REMOTE_READ


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (Exporter(numpy.ones(100)[::2]), "not contiguous. Pass whole=True"),
        (DeviceArray(FAKE, (8,), (4,)), "not contiguous"),
        (DeviceArray(0, (0,)), "empty"),
        (DeviceArray(FAKE, None), "malformed"),
        (Exporter(numpy.ones(3, "datetime64[s]")), "cannot be exported"),
    ],
)
def test_what_cannot_be_registered_says_why(start, sim, value, words):
    with pytest.raises(ValueError, match=words):
        start(sim).pool().register(value)


@pytest.mark.parametrize("library", ["numpy", "torch", "memoryview"])
def test_a_strided_view_with_whole_covers_its_base(start, sim, library):
    base = memoryview(bytearray(8 * 50_000)).cast("d") if library == "memoryview" else None
    base = base or pytest.importorskip(library).zeros(50_000, dtype=float)
    pool = start(sim, cache="held").pool()
    with pool.register(base[10:1000:7], whole=True) as strided, pool.register(base) as entire:
        assert (strided.address - entire.address, strided.nbytes) == (80, 8 * (7 * 141 + 1))
        assert (strided.key, sim.registers) == (entire.key, 1)
        if library != "torch":
            with pool.register(base[20:9:-5], whole=True) as backwards:
                assert (backwards.address - entire.address, backwards.nbytes) == (80, 88)


def test_register_many_takes_objects_each_with_its_own_access(start, sim):
    runtime = start(sim, cache="owner")
    pool, array, text, block = runtime.pool(), numpy.ones(50_000), bytes(9 * PAGE), runtime.alloc(64)
    with pool.register_many([array[::2], text, block, array[5:]], whole=True) as batch:
        assert len(batch) == 4 and batch.keys[0] == batch.keys[3] and batch.keys[2] == block.keys[pool.name]
        assert [region.access for region in sim.live[1:]] == [Access.ALL, Access.REMOTE_READ]
        alive = weakref.ref(array)
        del array
        assert alive() is not None
    block.free()
    assert alive() is None and runtime.finalize().ok


@pytest.mark.parametrize(
    ("values", "options", "error", "words"),
    [
        ([bytes(9), numpy.ones(9)[::2]], {}, ValueError, "object 1: .*not contiguous"),
        ([FAKE], {}, TypeError, "Addresses need sizes"),
        (numpy.ones((3, 9)), {}, TypeError, "a list of objects"),
        ([bytes(9)], {"memory": "cuda:0"}, TypeError, "need sizes"),
        ([FAKE], {"sizes": 1, "whole": True}, TypeError, "for objects"),
    ],
)
def test_a_bad_list_registers_nothing(start, sim, values, options, error, words):
    with pytest.raises(error, match=words):
        start(sim).pool().register_many(values, **options)
    assert calls_of(sim, "register") == []
