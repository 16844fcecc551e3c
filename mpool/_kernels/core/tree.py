"""A cache's index: an interval tree of regions, as a treap ordered by (start, index). The lock is held."""

from mpool._kernels.compiler.assertions import require
from mpool._kernels.compiler.decorators import inlined, kernel
from mpool._kernels.compiler.intrinsics import address_of, load32, prefetch, store32
from mpool._kernels.core.basics import node_at, region_at
from mpool._native.layout import Cache, RegionIndex

DEEPEST = 200  # No real tree is this deep, but one that is read during a change may have a cycle.
MOST_CHECKED = 1000  # The checked build walks a whole tree or list at each change, up to this size.


@inlined
def priority(index: RegionIndex) -> int:
    """A hash that never overflows, since the compiler may assume that a product does not, and leave it out."""
    mixed = (int(index) * 0x7FEB352D) & 0xFFFFFFFF
    return ((mixed ^ (mixed >> 15)) * 0x5BD1E995) & 0xFFFFFFFF


@inlined
def precedes(first: RegionIndex, second: RegionIndex) -> bool:
    difference = region_at(first).start - region_at(second).start
    return (difference or int(first) - int(second)) < 0


@kernel
def refreshed(index: RegionIndex) -> RegionIndex:
    node = node_at(index)
    node.max_end = max(region_at(index).end, max(node_at(node.left).max_end, node_at(node.right).max_end))
    return index


@inlined
def link_towards(parent: RegionIndex, index: RegionIndex) -> int:
    """The address of the parent's left or right child, on the side where this node belongs."""
    link: int = (
        node_at(parent).address_of_left if precedes(index, parent) else node_at(parent).address_of_right
    )
    return link


@kernel
def insert_at_top(root: RegionIndex, index: RegionIndex) -> RegionIndex:
    """The new node outranks all of this subtree, so it is rotated up to become its root."""
    if root == 0:
        return refreshed(index)
    node, new = node_at(root), node_at(index)
    if precedes(index, root):
        insert_at_top(node.left, index)
        node.left = new.right
        new.right = refreshed(root)
    else:
        insert_at_top(node.right, index)
        node.right = new.left
        new.left = refreshed(root)
    return refreshed(index)


@kernel
def tree_insert(root: RegionIndex, index: RegionIndex) -> RegionIndex:
    """Returns the new root. The new node has no children."""
    link, below = 0, root
    while below != 0 and priority(below) >= priority(index):
        node_at(below).max_end = max(node_at(below).max_end, region_at(index).end)
        link = link_towards(below, index)
        below = RegionIndex(load32(link))
    insert_at_top(below, index)
    if link == 0:
        return index
    store32(link, int(index))
    return root


@kernel
def tree_join(low: RegionIndex, high: RegionIndex) -> RegionIndex:
    if low == 0 or high == 0:
        return RegionIndex(int(low) | int(high))
    if priority(low) > priority(high):
        node_at(low).right = tree_join(node_at(low).right, high)
        return refreshed(low)
    node_at(high).left = tree_join(low, node_at(high).left)
    return refreshed(high)


@kernel
def remove_and_refresh(root: RegionIndex, index: RegionIndex) -> RegionIndex:
    if root == index:
        return tree_join(node_at(root).left, node_at(root).right)
    link = link_towards(root, index)
    store32(link, int(remove_and_refresh(RegionIndex(load32(link)), index)))
    return refreshed(root)


@kernel
def tree_remove(root: RegionIndex, index: RegionIndex) -> RegionIndex:
    """Returns the new root. The nodes that reach further than this one need no refreshing, and most do."""
    link, below = 0, root
    while below != index and node_at(below).max_end > region_at(index).end:
        link = link_towards(below, index)
        below = RegionIndex(load32(link))
    rest = remove_and_refresh(below, index)
    if link == 0:
        return rest
    store32(link, int(rest))
    return root


@kernel
def overlap_after(root: RegionIndex, start: int, end: int, place: int, after: RegionIndex) -> RegionIndex:
    """Like `next_overlap`, where `after` started at `place`, and may have left the tree since."""
    while root != 0 and node_at(root).max_end > start:
        prefetch(address_of(node_at(node_at(root).right)))  # Fetched while the left child is looked at.
        prefetch(address_of(region_at(node_at(root).right)))
        prefetch(address_of(region_at(node_at(root).left)))
        if after == 0 or ((place - region_at(root).start) or (int(after) - int(root))) < 0:
            found = overlap_after(node_at(root).left, start, end, place, after)
            if found != 0 or region_at(root).start >= end:
                return found
            if region_at(root).end > start:
                return root
        root = node_at(root).right
    return 0


@kernel
def first_overlap(root: RegionIndex, start: int, end: int) -> RegionIndex:
    """It never has to turn back: if a left subtree reaches past `start` and has none, all the rest starts too late."""
    for _ in range(DEEPEST):
        node = node_at(root)
        if node_at(node.left).max_end > start:
            root = node.left
        elif root == 0 or region_at(root).start >= end:
            return 0
        elif region_at(root).end > start:
            break
        else:
            root = node.right
    return root


@inlined
def next_overlap(root: RegionIndex, start: int, end: int, after: RegionIndex) -> RegionIndex:
    """The first region after `after` (0: the first of all) that starts below `end` and ends above `start`."""
    if node_at(root).max_end <= start:
        return 0
    if after == 0:
        return first_overlap(root, start, end)
    return overlap_after(root, start, end, region_at(after).start, after)


@kernel
def check_subtree(cache: Cache, root: RegionIndex, low: RegionIndex, high: RegionIndex) -> int:
    """Its nodes lie between the nodes `low` and `high`, where 0 is no bound. Returns how many there are."""
    if root == 0:
        return 0
    node = node_at(root)
    require(region_at(root).cache == cache.number, "a tree holds only its own cache's regions")
    require((low == 0 or precedes(low, root)) and (high == 0 or precedes(root, high)), "a tree is in order")
    for child in (node.left, node.right):
        require(
            child == 0 or priority(child) <= priority(root), "a node has no lower priority than its children"
        )
    furthest = max(region_at(root).end, max(node_at(node.left).max_end, node_at(node.right).max_end))
    require(node.max_end == furthest, "a node knows the highest end below it")
    return 1 + check_subtree(cache, node.left, low, root) + check_subtree(cache, node.right, root, high)


@kernel
def check_tree(cache: Cache) -> None:
    if cache.regions <= MOST_CHECKED:
        require(
            check_subtree(cache, cache.root, 0, 0) == cache.regions, "a cache's count is that of its tree"
        )
