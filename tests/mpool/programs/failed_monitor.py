"""Replaces the monitor's descriptor, after which nothing may be kept idle."""

import os

import pytest

import mpool
from memory import counting, map_pages, touch
from support import PAGE

with mpool.Runtime([counting()], monitor="userfaultfd") as runtime:
    pool, address = runtime.pool(), map_pages(1)
    assert [touch(pool, address, PAGE) for _ in range(2)] == [False, True]
    os.dup2(os.open("/dev/null", os.O_RDONLY), runtime._context.tables.header.userfaultfd)
    map_pages(1, at=address)
    with pytest.warns(RuntimeWarning, match="monitor failed.*Idle regions are not kept"):
        assert [touch(pool, address, PAGE) for _ in range(2)] == [False, False]
    assert pool.stats().regions == 0
