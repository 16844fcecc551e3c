"""Searching the open caches' trees without the lock, which is how a hook learns that a call concerns no region.

Each open cache has a word in `ProcessTables.roots`, with its tree's root, a flag that is set during a change, and a
count of the changes. A search is believed only if the word is the same before and after it. The words and the regions
lie in tables that are never unmapped, so a search that races with a change reads nonsense at worst.
"""

from mpool._kernels.compiler.decorators import inlined, kernel
from mpool._kernels.compiler.intrinsics import (
    atomic_load,
    load,
    load_fence,
    store,
    store_fence,
    store_release,
    tables,
)
from mpool._kernels.core.tree import next_overlap
from mpool._native.layout import INDEX_MASK, ROOT_SLOTS, Cache, RegionIndex

CHANGING = INDEX_MASK + 1
ONE_CHANGE = 2 * CHANGING
ATTEMPTS = 8


@inlined
def begin_tree_change(cache: Cache) -> None:
    if cache.root_word != 0:
        store(cache.root_word, load(cache.root_word) | CHANGING)
        store_fence()


@inlined
def end_tree_change(cache: Cache, root: RegionIndex) -> None:
    cache.root = root
    if cache.root_word != 0:
        store_release(cache.root_word, (load(cache.root_word) & -ONE_CHANGE) + ONE_CHANGE + int(root))


@kernel
def list_root(cache: Cache) -> None:
    """The lock is held. Once there have been more caches than words, every search says that it found something."""
    slot = 0
    while slot < ROOT_SLOTS and load(tables().address_of_roots + 8 * slot) != 0:
        slot += 1
    if slot < ROOT_SLOTS:
        cache.root_word = tables().address_of_roots + 8 * slot
        end_tree_change(cache, cache.root)
    store_release(tables().address_of_roots_used, max(tables().roots_used, slot + 1))


@kernel
def unlist_root(cache: Cache) -> None:
    """The lock is held."""
    if cache.root_word != 0:
        store_release(cache.root_word, 0)
    cache.root_word, used = 0, tables().roots_used
    while 0 < used <= ROOT_SLOTS and load(tables().address_of_roots + 8 * (used - 1)) == 0:
        used -= 1
    store_release(tables().address_of_roots_used, used)


@inlined
def may_overlap(word: int, start: int, end: int) -> bool:
    for _ in range(ATTEMPTS):
        before = atomic_load(word)
        is_found = next_overlap(RegionIndex(before & INDEX_MASK), start, end, 0) != 0
        load_fence()
        if atomic_load(word) == before and (before & CHANGING) == 0:
            return is_found
    return True


@inlined
def may_touch_a_region(start: int, end: int) -> bool:
    """It says yes in error only while a tree is being changed."""
    used = atomic_load(tables().address_of_roots_used)
    for slot in range(used):
        if used > ROOT_SLOTS or may_overlap(tables().address_of_roots + 8 * slot, start, end):
            return True
    return False
