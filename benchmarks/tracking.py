"""What tracking a block costs under `leakcheck`, beside what tracemalloc adds to an allocation; 12 frames each."""

import os
import subprocess
import sys
import tracemalloc

from measuring import best_of, row, timed

import mpool

CALLS = 20_000


def twelve_deep(work, depth=12):
    return twelve_deep(work, depth - 1) if depth else timed(work, CALLS)()


def blocks():
    with mpool.Runtime("mlock") as runtime:
        pool = runtime.pool()

        def work():
            for _ in range(CALLS):
                pool.alloc(64).free()

        return best_of(lambda: twelve_deep(work))[0]


def objects(frames):
    def work():
        for _ in range(CALLS):
            object()  # Exactly one allocation and its free.

    tracemalloc.start(frames) if frames else None
    try:
        return twelve_deep(work)
    finally:
        tracemalloc.stop()


def in_child(*prefix, **environment):
    command = [*prefix, sys.executable, __file__, "child"]
    return lambda: float(subprocess.check_output(command, env={**os.environ, **environment}))


if __name__ == "__main__" and sys.argv[1:]:
    print(blocks())
elif __name__ == "__main__":
    gate = [sys.executable, "-m", "leakcheck", "-q", "--num-callers=12"]
    sides = (
        in_child(),
        in_child(*gate),
        in_child(*gate, MPOOL_CHECKING="no"),
        lambda: objects(0),
        lambda: objects(12),
    )
    plain, gated, unchecked, untraced, traced = best_of(*sides, repeats=3)
    row(
        "Added to a block by leakcheck, 12 frames: tracemalloc",
        gated - plain,
        traced - untraced,
        "ns",
        at_most=0.33,
    )
    row("The same without red zones and poison: tracemalloc", unchecked - plain, traced - untraced, "ns")
