"""A user's test suite, with runtimes in fixtures of two scopes."""

import numpy
import pytest

import mpool


@pytest.fixture(scope="session")
def rt():
    with mpool.Runtime() as runtime, runtime.alloc(64):
        yield runtime


@pytest.fixture
def own():
    with mpool.Runtime() as runtime:
        yield runtime


def test_clean(rt):
    rt.pool().register(numpy.ones(4096)).release()


def test_leaks_a_registration(rt):
    rt.pool().register(numpy.ones(4096))


def test_clean_with_its_own(own):
    own.alloc(64).free()


def test_leaks_with_its_own(own):
    own.alloc(64)


def test_last(rt):
    rt.alloc(64, permanent=True)
