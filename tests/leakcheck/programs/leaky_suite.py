"""A user's test suite, in which some tests and fixtures leak."""

import itertools
import threading

import handmade
import pytest

import leakcheck

addresses = itertools.count(1)


def take(nbytes):
    leakcheck.track(address := next(addresses), nbytes, "buffer")
    return address


@pytest.fixture
def cleans_up():
    made = [take(1)]
    yield made
    for address in made:
        leakcheck.untrack(address)


@pytest.fixture
def leaky():
    take(2)


@pytest.fixture(scope="module")
def shared():
    address = take(3)
    yield
    leakcheck.untrack(address)


@pytest.fixture(scope="module")
def writer(shared):
    made = handmade.Writer()
    yield made
    made.finalize()


@pytest.fixture(scope="class")
def leaky_class(shared):
    take(40)
    yield
    take(500)


def test_clean(cleans_up, shared):
    cleans_up.append(take(4))


def test_leaks():
    take(1234)


def test_after_a_leak(shared):
    pass


def test_leaky_fixture(leaky):
    pass


def test_leaks_into_a_wider_scope(writer):
    writer.make(5)


def test_asks_late(request):
    request.getfixturevalue("writer")


def test_fails_anyway():
    take(6)
    assert "own" == "reason"


def test_suppressed():
    take(7)


def test_leaks_on_a_thread():
    thread = threading.Thread(target=take, args=(8,))
    thread.start()
    thread.join()


def test_leaks_at_finalize():
    own = handmade.Writer()
    own.make(9)
    own.finalize()


class TestWider:
    def test_first(self, leaky_class):
        pass

    def test_last(self, leaky_class):
        pass


@pytest.mark.allow_leaks
def test_allowed():
    take(1 << 30)


@pytest.mark.allow_leaks(max_bytes=10)
def test_within():
    take(10)


@pytest.mark.allow_leaks(max_bytes=10)
def test_beyond():
    take(11)


@pytest.mark.allow_leaks(bytes="many")
def test_bad_marker():
    pass


def test_last_of_all():
    pass
