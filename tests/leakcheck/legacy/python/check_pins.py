"""An old suite with one leaking test. The tests that use it rename a copy, so that only their pytest collects it."""

import leakcheck


def pin(address):
    leakcheck.track(address, 4096, "weights")


def test_load():
    for number in range(1):
        pin(number + 1)
