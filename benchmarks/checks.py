"""What a test costs under `pytest --leakcheck` beside 200,000 live blocks, against the same test beside none."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from measuring import best_of, row

import mpool

TESTS = 500
LIVE = 200_000
# The project's own settings switch the plugin off.
PLAIN_PYTEST = "-c", os.devnull, f"--rootdir={Path(__file__).parent}", "-p", "no:cacheprovider"


@pytest.fixture(scope="session")
def runtime():
    with mpool.Runtime("mlock") as runtime:
        blocks = [runtime.alloc(64) for _ in range(int(os.environ["LIVE_BLOCKS"]))]
        starts = []
        yield runtime, starts
        gaps = sorted(later - earlier for earlier, later in itertools.pairwise(starts))
        Path(os.environ["RESULT_FILE"]).write_text(str(gaps[len(gaps) // 2] * 1000))
        for block in blocks:
            block.free()


@pytest.mark.parametrize("number", range(TESTS))
def test_ten_blocks(runtime, number):
    runtime, starts = runtime
    starts.append(time.perf_counter())
    for block in [runtime.alloc(64) for _ in range(10)]:
        block.free()


def median_test(live, *, prefix=(), flags=("--leakcheck",)):
    def side():
        with tempfile.NamedTemporaryFile("r") as result:
            command = [*prefix, sys.executable, "-m", "pytest", *PLAIN_PYTEST, *flags, __file__]
            environment = {**os.environ, "LIVE_BLOCKS": str(live), "RESULT_FILE": result.name}
            subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
            return float(result.read())

    return side


if __name__ == "__main__":
    gate = [sys.executable, "-m", "leakcheck", "-q"]
    sides = [median_test(live, prefix=prefix) for prefix in ((), gate) for live in (LIVE, 0)]
    many, none, gated_many, gated_none, unchecked = best_of(*sides, median_test(0, flags=()), repeats=3)
    row("A test under --leakcheck, 200k live blocks: none", many, none, "ms", at_most=1.5)
    row("The same under the command", gated_many, gated_none, "ms", at_most=1.5)
    row("A test under --leakcheck: without the flag", none, unchecked, "ms")
