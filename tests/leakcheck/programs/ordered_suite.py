"""A user's test suite, whose verdicts could depend on which test is a fixture's first or last."""

import contextlib

import pytest

import leakcheck
import mpool

KEPT = []


class Connection:
    """It takes its buffer at first use."""

    def __init__(self, rt):
        self.rt, self.buffer = rt, None

    def send(self):
        self.buffer = self.buffer or self.rt.alloc(64)


@pytest.fixture(scope="module")
def rt():
    with mpool.Runtime() as runtime:
        yield runtime


@pytest.fixture(scope="module")
def store(rt):
    blocks = []
    yield lambda: blocks.append(rt.alloc(100))
    for block in blocks:
        block.free()


@pytest.fixture(scope="module")
def connection(rt):
    made = Connection(rt)
    yield made
    if made.buffer:
        made.buffer.free()


@pytest.fixture(scope="module")
def factory(rt, request):
    return lambda: request.addfinalizer(rt.alloc(200).free)


@pytest.fixture(scope="module")
def addresses():
    tracked = []
    yield tracked
    for address in tracked:
        leakcheck.untrack(address)


@pytest.fixture
def array(rt):
    with rt.alloc(300) as block:
        yield block.array()


@pytest.fixture(scope="module")
def shared_arrays(rt):
    with rt.alloc(400) as block:
        yield {"all": block.array()}


def test_stores(store):
    store()


def test_stores_too(store):
    store()


def test_sends(connection):
    connection.send()


def test_sends_too(connection):
    connection.send()


def test_uses_a_factory(factory):
    factory()


def test_uses_arrays(array, shared_arrays):
    array[0] = shared_arrays["all"][0]


def test_keeps_in_a_global(rt, store):
    store()
    KEPT.append(rt.alloc(1000))


def test_frees_twice(rt):
    block = rt.alloc(64)
    block.free()
    with contextlib.suppress(mpool.InvalidFreeError):
        block.free()


def test_keeps_a_view(rt):
    with rt.alloc(2000) as block:
        KEPT.append(block.array())


class TestWithAttributes:
    @classmethod
    def setup_class(cls):
        cls.blocks = []

    @classmethod
    def teardown_class(cls):
        for block in cls.blocks:
            block.free()

    def test_adds(self, rt):
        self.blocks.append(rt.alloc(500))

    def test_adds_too(self, rt):
        self.blocks.append(rt.alloc(500))


def test_tracks(addresses):
    addresses.append(4096)
    leakcheck.track(4096, 3000, "buffer")
