"""Put, get and expose move an object's elements in their logical order, or refuse it."""

import pytest

from driven import Driven, Raised

pytestmark = pytest.mark.extended

# Each has 24 elements of 8 bytes. `grid` is 4 by 6, and `wide` is 4 by 12.
IN_ORDER = [
    "grid",
    "wide[2:].reshape(1, 24).T",
    "grid.view('M8[s]')",
    "grid.view(numpy.matrix)",
    "memoryview(grid)",
    "Foreign(grid)",
    "Foreign(wide[2:].reshape(1, 24).T)",
    "torch.from_numpy(grid)",
    "torch.from_numpy(wide)[2:].view(24, 1).t()",
    "torch.from_numpy(grid).untyped_storage()",
]
DENSE = [
    ("grid.T", "Fortran order"),
    ("grid.T.view('M8[s]')", "Fortran order"),
    ("numpy.ma.array(grid.T)", "Fortran order"),
    ("memoryview(grid.T)", "Fortran order"),
    ("grid.astype(object)", "pointers"),
    ("Foreign(grid.T)", "transposed"),
    ("Foreign(grid[::-1])", "reversed"),
    ("torch.from_numpy(grid).t()", r"tensor\.contiguous"),
    ("torch.nn.Parameter(torch.from_numpy(grid).t())", r"tensor\.contiguous"),
    ("torch.ones(1, 2, 3, 4).double().to(memory_format=torch.channels_last)", r"tensor\.contiguous"),
    ("torch.from_numpy(grid).view(torch.complex64).conj()", "conjugate"),
    ("torch._neg_view(torch.from_numpy(grid))", "negative"),
]
ONLY_WHOLE = [
    "grid[::-1]",
    "grid.reshape(2, 3, 4).transpose(1, 0, 2)",
    "wide[:, ::2]",
    "memoryview(bytearray(384))[::2]",
    "Foreign(wide[:, :6])",
    "torch.from_numpy(wide)[:, :6]",
    "torch.from_numpy(grid)[0].expand(4, 6)",
]
USES = ["endpoint.put(given, window)", "endpoint.get(given, window)", "endpoint.expose(given)"]


@pytest.fixture(scope="module")
def opened(libfabric):
    with Driven() as process:
        process("""
            import numpy
            runtime = mpool.Runtime([btl.Ofi(providers="tcp", domains="lo")])
            pool, far = runtime.pool(), numpy.zeros(96)
            endpoint, exposed = btl.Endpoint(pool), pool.register(far, permanent=True)
            window = endpoint.expose(exposed)
        """)
        yield process
        assert process("runtime.finalize().ok")


@pytest.fixture
def make(opened):
    def make(source):
        if "torch" in source:
            try:
                opened("import torch")
            except Raised:
                pytest.skip("torch is not installed")
        opened(
            "far[:], wide = -1, numpy.arange(-24.0, 24).reshape(4, 12); grid = wide[2:].reshape(4, 6).copy()"
        )
        opened(f"given = value = {source}")
        return opened

    yield make
    assert opened("pool.flush(); pool.stats().regions") == 1


def assert_refused(process, uses, reason):
    for use in uses:
        with pytest.raises(Raised, match=reason) as raised:
            process(use)
        assert raised.value.kind == "ValueError"
    assert process("bool((far == -1).all() and (grid.ravel() == range(24)).all())")


@pytest.mark.parametrize("whole", [None, False, True], ids=["object", "registration", "whole"])
@pytest.mark.parametrize("source", IN_ORDER)
def test_what_is_in_order_arrives_in_order(make, source, whole):
    process = make(source)
    if whole is not None:
        assert (
            process("given = pool.register(value, whole=whole); endpoint.expose(given).nbytes", whole=whole)
            == 192
        )
    assert process("endpoint.put(given, window); far[:25].tolist()") == [*range(24), -1]
    process("far *= 2; endpoint.get(given, window); far[:] = -1; endpoint.put(given, window)")
    assert process("given is value or given.release(); far[:24].tolist()") == [*range(0, 48, 2)]


@pytest.mark.parametrize(("source", "reason"), DENSE)
def test_what_is_dense_but_out_of_order_is_refused(make, source, reason):
    process = make(source)
    assert_refused(process, USES[:2], reason)
    for whole in (False, True):
        process("given = pool.register(value, whole=whole)", whole=whole)
        assert_refused(process, USES, reason)
        process("given.release()")


@pytest.mark.parametrize("source", ONLY_WHOLE)
def test_what_only_registers_whole_is_refused(make, source):
    process = make(source)
    assert_refused(process, USES[:2], "not contiguous")
    process("given = pool.register(value, whole=True)")
    assert_refused(process, USES, "strided")
    process("given.release()")


def test_a_raw_range_is_bytes_whatever_keeps_it(make):
    process = make("grid.T")
    process("given = pool.register_range(grid.ctypes.data, grid.nbytes, owner=value)")
    assert process("endpoint.put(given, window); far[:24].tolist()") == [*range(24)]
    process("endpoint.expose(given); given.release()")


@pytest.mark.parametrize("use", USES)
def test_a_batch_is_refused_by_name(make, use):
    process = make("pool.register_many([grid])")
    with pytest.raises(Raised, match="Batch") as raised:
        process(use)
    assert process("given.release()") is None and raised.value.kind == "TypeError"
