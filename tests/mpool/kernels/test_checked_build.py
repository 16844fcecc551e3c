"""With MPOOL_DEBUG=1, a kernel that finds one of its rules broken names the rule and aborts."""

import signal
import sys

import pytest

from support import TESTS, run

pytestmark = pytest.mark.checked


def corrupt(what):
    command = [sys.executable, TESTS / "mpool/programs/corrupt_the_cache.py", what]
    return run(command, env={"MPOOL_DEBUG": "1"})


def test_correct_use_breaks_no_rule():
    result = corrupt("nothing")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("what", "rule"),
    [
        ("count", "a reference count never falls below zero"),
        ("state", "only a live region is valid"),
        ("list", "a list's links agree in both directions"),
        ("tree", "a tree is in order"),
        ("lock", "the lock is not held while locking, allocating or running Python"),
    ],
)
def test_a_broken_rule_is_named(what, rule):
    result = corrupt(what)
    assert result.returncode == -signal.SIGABRT, result.stderr
    assert result.stderr.endswith(f"mpool: a kernel found this rule broken: {rule}\n")
