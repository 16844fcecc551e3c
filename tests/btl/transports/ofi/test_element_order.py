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
    "grid.T",
    "grid.T.view('M8[s]')",
    "numpy.ma.array(grid.T)",
    "memoryview(grid.T)",
    "Foreign(grid.T)",
    "Foreign(grid[::-1])",
    "torch.from_numpy(grid).t()",
    "torch.nn.Parameter(torch.from_numpy(grid).t())",
    "torch.from_numpy(grid).view(1, 2, 3, 4).to(memory_format=torch.channels_last)",
]
NOT_ELEMENTS = [
    ("grid.astype(object)", "pointers"),
    ("torch.from_numpy(grid).view(torch.complex64).conj()", "conjugate"),
    ("torch._neg_view(torch.from_numpy(grid))", "negative"),
]
ONLY_WHOLE = [
    "grid[::-1]",
    "grid.reshape(2, 3, 4).transpose(1, 0, 2)",
    "wide[:, ::2]",
    "memoryview(wide.ravel())[::2]",
    "Foreign(wide[:, :6])",
    "torch.from_numpy(wide)[:, :6]",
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

            def elements(value):
                if hasattr(value, "detach"):
                    value = value.detach().numpy()
                array = numpy.from_dlpack(value) if isinstance(value, Foreign) else numpy.asarray(value)
                return array.view("float64").ravel().tolist()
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


@pytest.mark.parametrize(("source", "reason"), NOT_ELEMENTS)
def test_an_object_whose_bytes_are_not_its_elements_is_refused(make, source, reason):
    process = make(source)
    assert_refused(process, USES[:2], reason)
    for whole in (False, True):
        process("given = pool.register(value, whole=whole)", whole=whole)
        assert_refused(process, USES, reason)
        process("given.release()")


@pytest.mark.parametrize("is_registered", [False, True], ids=["object", "registration"])
@pytest.mark.parametrize("source", DENSE + ONLY_WHOLE)
def test_a_view_moves_in_its_own_order_and_its_gaps_stay(make, source, is_registered):
    process = make(source)
    before = process("elements(value)")
    if is_registered:
        process("given = pool.register(value, whole=True)")
    assert process("endpoint.put(given, window); far[:25].tolist()") == [*before, -1]
    assert process("far[:] = range(100, 196); endpoint.get(given, window); elements(value)") == [
        *range(100, 124)
    ]
    assert process("int((wide >= 100).sum() + (grid >= 100).sum())") <= 24
    process("given is value or given.release()")


@pytest.mark.parametrize("source", DENSE + ONLY_WHOLE)
def test_a_window_on_a_view_counts_its_elements(make, source):
    process = make(source)
    before = process("elements(value)")
    process(
        "given = pool.register(value, whole=True); part = btl.Window.from_bytes(bytes(endpoint.expose(given)))"
    )
    assert process("endpoint.get(far[:24], part); part.nbytes, far[:24].tolist()") == (192, before)
    process("endpoint.put(numpy.arange(100.0, 120).reshape(5, 4)[:, :2], part[24:104]); given.release()")
    assert process("elements(value)") == [
        *before[:3],
        100,
        101,
        104,
        105,
        108,
        109,
        112,
        113,
        116,
        117,
        *before[13:],
    ]


def test_a_pinned_page_with_thousands_of_runs_can_be_awaited(make):
    process = make("numpy.arange(9000.0).reshape(3000, 3)")
    process("""
        import asyncio
        target, turns = numpy.zeros((2, 3000)), []

        async def count_turns():
            while True:
                turns.append(await asyncio.sleep(0.001))

        async def main():
            task = asyncio.create_task(count_turns())
            await endpoint.start_put(pool.pin(value[:, 1:]), endpoint.expose(pool.pin(target.T)))

        asyncio.run(main())
    """)
    assert process("bool((target.T == value[:, 1:]).all()), len(turns) > 0") == (True, True)
    process("del target, value, given")


def test_an_expanded_tensor_can_be_put_but_is_no_target(make):
    process = make("torch.from_numpy(grid)[0].expand(4, 6)")
    assert_refused(process, USES[1:2], "share memory")
    assert process("endpoint.put(given, window); far[:24].tolist()") == [*range(6)] * 4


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
