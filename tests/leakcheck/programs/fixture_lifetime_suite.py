"""A user's test suite, which passes only if a fixture's value ends with the fixture."""

import weakref

import pytest


class Model:
    pass


alive = weakref.WeakSet()


@pytest.fixture(scope="module", params=[1, 2])
def model():
    return Model()


def test_one_at_a_time(model):
    alive.add(model)
    assert len(alive) == 1
