"""Makes three leaks and an error, each with a stack of its own."""

import contextlib

import handmade

import leakcheck

writer = handmade.Writer()


def make(nbytes):
    return writer.make(nbytes)


make(1)
make(20)
kept = writer.make(300)
with contextlib.suppress(ValueError):
    leakcheck.untrack(1)
