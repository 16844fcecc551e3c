"""How much a pool pins for what is asked of it."""

import random

from measuring import MiB, do_nothing, row

import mpool

STEPS = 200_000


def mix(draw, live_blocks, seed=0):
    """Peak pinned and peak requested MiB, while random blocks come and go around a steady count."""
    chance, live = random.Random(seed), []
    with mpool.Runtime([do_nothing()]) as runtime:
        pool = runtime.pool()
        for _ in range(STEPS):
            if chance.random() < len(live) / (2 * live_blocks):
                live.pop(chance.randrange(len(live))).free()
            else:
                live.append(pool.alloc(draw(chance)))
        for block in live:
            block.free()
        return pool.stats().peak_registered_bytes / MiB, pool.stats().peak_requested_bytes / MiB


if __name__ == "__main__":
    draws = {
        "log-uniform": lambda chance: int(2 ** chance.uniform(6, 24)),
        "uniform": lambda chance: chance.randint(64, 16 * MiB),
    }
    for name, draw in draws.items():
        for live_blocks in (20, 200, 2000):
            row(
                f"Peak pinned, {name} 64 B to 16 MiB, ~{live_blocks} live: requested",
                *mix(draw, live_blocks),
                "MiB",
                at_most=1.3,
            )
    with mpool.Runtime([do_nothing()]) as runtime, runtime.alloc(int(2.08 * 1024 * MiB)) as block:
        row(
            "Pinned for 2.08 GiB: requested",
            runtime.stats().registered_bytes / MiB,
            block.nbytes / MiB,
            "MiB",
            at_most=1.001,
        )
