"""The index of registrations by address, against a plain list."""

import random

import pytest

import mpool
from memory import FAKE, simulated
from support import PAGE, MiB


@pytest.mark.parametrize("seed", range(3))
def test_lookups_and_totals_follow_registers_and_releases(start, seed):
    chance, runtime = (
        random.Random(seed),
        start(simulated("a"), simulated("b"), cache="manual", max_bytes=MiB),
    )
    held = {pool: [] for pool in runtime.pools.values()}
    for pool, registrations in held.items():
        registrations.append(pool.register_range(FAKE, MiB))
    for _ in range(150):
        pool, registrations = chance.choice(list(held.items()))
        for _ in range(chance.choice([0, 1, 40])):
            registrations.append(
                pool.register_range(FAKE + chance.randrange(MiB - PAGE), chance.randint(1, PAGE))
            )
        for _ in range(min(chance.choice([0, 1, 30]), len(registrations) - 1)):
            registrations.pop(chance.randrange(1, len(registrations))).release()
        low = FAKE + chance.randrange(MiB)
        high = low + chance.choice([1, PAGE, MiB])
        ranges = sorted((each.address, each.nbytes) for each in registrations)
        found = sorted((record.address, record.nbytes) for record in pool._cache.holders(low, high))
        assert found == [(start, nbytes) for start, nbytes in ranges if start < high and start + nbytes > low]
        table = pool._cache.table
        assert (table.holders, table.holder_bytes) == (len(ranges), sum(nbytes for _, nbytes in ranges))
    runtime.finalize()  # With all of those leaked.
    assert not any(pool._cache.holders() for pool in held)


def test_a_refusal_says_that_its_figure_is_a_call_sites_total(start, sim):
    pool = start(sim, cache="manual", max_bytes=4 * MiB).pool()
    pages = [pool.register_range(FAKE + 2 * n * MiB, MiB // 2) for n in range(6)]
    with pool.register_range(FAKE + 20 * MiB, MiB):
        with pytest.raises(
            mpool.LimitError, match=r"4 MiB is held by 7 .* 6 registrations, in total 3 MiB at"
        ):
            pool.register_range(FAKE + 30 * MiB, MiB)
        while len(pages) > 1:
            pages.pop().release()
        with pytest.raises(mpool.LimitError, match=r"held by 2 .* 1 registration, in total 1 MiB at"):
            pool.register_range(FAKE + 30 * MiB, 3 * MiB)
    pages.pop().release()
