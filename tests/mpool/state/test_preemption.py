"""Any operation may be overtaken by any other, at any point. The program is programs/preemption.py."""

import sys

import pytest

from support import TESTS, run

pytestmark = pytest.mark.extended

OPERATIONS = [
    *("alloc", "pool_alloc", "free", "free_address", "view"),
    *("many", "empty", "heap_alloc", "new_heap", "close_heap"),
    *("miss", "batch", "hold_block", "release", "keys", "invalidate", "c_call", "flush"),
    *("stats", "snapshot", "load", "unload", "finalize", "other_runtime"),
]


def sweep(first, seconds, variant):
    result = run(
        [sys.executable, TESTS / "mpool/programs/preemption.py", first, ",".join(seconds), variant],
        timeout=900,
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > len(seconds)


@pytest.mark.parametrize(
    ("first", "second"),
    [("alloc", "unload"), ("finalize", "free"), ("free_address", "finalize"), ("new_heap", "finalize")],
)
def test_a_heap_changes_under_another_thread(monitor, first, second):
    sweep(first, [second], "caller")


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["caller", "concurrent", "strict"])
@pytest.mark.parametrize("first", OPERATIONS)
def test_every_pair(monitor, first, variant):
    sweep(first, [*OPERATIONS, "remap"], variant)  # A remap runs none of our Python, so it is never first.
