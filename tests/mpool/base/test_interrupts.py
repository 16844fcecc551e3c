"""A KeyboardInterrupt at any point of a miss, a release or teardown leaves the books true.

The interpreter runs signal handlers when a function starts and when a call to C returns. A profile function sees
just those moments, so each of them is tried in turn. The oracle is the ring's own list of slots.
"""

import itertools

import pytest

from support import TESTS, compile_c

pytestmark = pytest.mark.extended

QUICK = [("miss", "plain"), ("release", "plain"), ("finalize", "strict")]
CASES = itertools.product(
    ["miss", "batch", "release", "alloc", "many", "empty", "heap", "extend", "renew", "unload", "finalize"],
    ["plain", "strict"],
)


@pytest.mark.parametrize(
    ("work", "device"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (case not in QUICK)) for case in CASES],
)
def test_an_interrupt_at_every_point(program, uring, monitor, work, device):
    assert int(program("interrupt_sweep", work, device).stdout) > 10


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    output = tmp_path_factory.mktemp("books") / "libbooks.so"
    return compile_c(TESTS / "mpool/cache/books.c", output, "-shared", "-fPIC")


@pytest.mark.parametrize("caller", ["python", "compiled"])
@pytest.mark.parametrize(
    ("work", "error"),
    [
        ("release", "EAGAIN"),
        ("release", "EIO"),
        ("miss", "EIO"),
        pytest.param("finalize", "EAGAIN", marks=pytest.mark.slow),
        pytest.param("finalize", "EIO", marks=pytest.mark.slow),
    ],
)
def test_an_interrupt_at_every_point_of_a_failure(program, library, work, error, caller):
    """A region that is still registered keeps its transport loaded and is reported, and no other does."""
    assert int(program("interrupted_failure", work, error, library, caller).stdout) > 10
