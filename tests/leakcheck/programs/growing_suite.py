"""A user's test suite, whose leaks the tests edit to make them grow and shrink."""

import itertools

import pytest

import leakcheck

addresses = itertools.count(1)


def pin(count):
    for _ in range(count):
        leakcheck.track(next(addresses), 4096, "x")


@pytest.fixture(scope="module")
def shared():
    pin(1)


def test_old(shared):
    pin(1)


def test_clean():
    pass


@pytest.mark.parametrize("case", range(3))
def test_cases(case):
    pin(1)


@pytest.mark.allow_leaks
def test_allowed():
    pin(1)
