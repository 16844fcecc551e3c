"""The long test programs, which are kept in ../programs so that the linter sees them."""

from support import TESTS

PROGRAMS = TESTS / "leakcheck" / "programs"


def program(name):
    return (PROGRAMS / name).read_text()
