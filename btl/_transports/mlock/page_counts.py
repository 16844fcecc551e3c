"""Which pages lie in at least one of a set of ranges.

A count for each page would make one large range slow, and a list of ranges would make many ranges slow. So this
is a sparse segment tree.

Nodes are numbered as in a heap, so node n has children 2n and 2n + 1, and page p is
the leaf 2**64 + p. A range is counted on the few nodes that tile it, so a change costs the logarithm of its
length, however many other ranges there are and however they nest.
"""

from collections.abc import Iterable

_LEAF_LEVEL = 64
_FIRST_LEAF = 1 << _LEAF_LEVEL
_PARTLY, _WHOLLY = 1, 2

Pages = tuple[int, int]  # The first page, and the one after the last.


def _tiles(pages: Pages) -> list[int]:
    """Return the fewest nodes that together cover exactly these pages."""
    low, high = pages[0] + _FIRST_LEAF, pages[1] + _FIRST_LEAF
    nodes = []
    while low < high:
        if low & 1:
            nodes.append(low)
        if high & 1:
            nodes.append(high - 1)
        low, high = (low + 1) >> 1, high >> 1
    return nodes


class _Tree:
    def __init__(self, ranges: Iterable[Pages]) -> None:
        ranges = list(ranges)
        # Levels above the longest range would never be asked about, so they are not kept.
        height = max((end - first for first, end in ranges), default=1).bit_length() - 1
        self.longest = (2 << height) - 1
        self._top = _FIRST_LEAF >> height
        self._counts: dict[int, int] = {}  # How many ranges are counted on each node.
        self._covered: dict[int, int] = {}  # _PARTLY or _WHOLLY, for each node with a covered page.
        for pages in ranges:
            self.change(pages, 1)

    def change(self, pages: Pages, by: int) -> None:
        counts, covered, top = self._counts, self._covered, self._top
        for node in _tiles(pages):
            if count := counts.get(node, 0) + by:
                counts[node] = count
            else:
                del counts[node]
            while node >= top:
                below = covered.get(2 * node, 0) + covered.get(2 * node + 1, 0)
                state = _WHOLLY if (node in counts or below == 2 * _WHOLLY) else (_PARTLY if below else 0)
                if state == covered.get(node, 0):
                    break
                if state:
                    covered[node] = state
                else:
                    del covered[node]
                node >>= 1

    def gaps(self, pages: Pages) -> list[Pages]:
        """Return the parts of `pages` that no range covers, in order."""
        found = []
        pending = [node for node in _tiles(pages) if not self._counted_above(node)]
        while pending:
            node = pending.pop()
            state = self._covered.get(node, 0)
            if state == _PARTLY:
                pending += (2 * node, 2 * node + 1)
            elif not state:
                level = _LEAF_LEVEL + 1 - node.bit_length()
                found.append(((node << level) - _FIRST_LEAF, ((node + 1) << level) - _FIRST_LEAF))
        joined: list[Pages] = []
        for first, end in sorted(found):
            if joined and joined[-1][1] == first:
                first = joined.pop()[0]
            joined.append((first, end))
        return joined

    def _counted_above(self, node: int) -> bool:
        while (node := node >> 1) >= self._top:
            if node in self._counts:
                return True
        return False


class PageCounts:
    """Ranges by handle. An exception or a nested call at any point leaves the counts true.

    `_ranges` is the truth, and the tree is an index of it. The tree is taken away while it changes, so that
    whoever finds it missing builds another.
    """

    def __init__(self) -> None:
        self._ranges: dict[int, Pages] = {}
        self._tree: _Tree | None = None

    def add(self, handle: int, pages: Pages) -> None:
        tree, self._tree = self._tree, None
        self._ranges[handle] = pages
        if len(self._ranges) == 1:
            return  # A lone range needs no index.
        if tree is None or pages[1] - pages[0] > tree.longest:
            tree = _Tree(self._ranges.values())
        else:
            tree.change(pages, 1)
        self._tree = self._tree or tree

    def remove(self, handle: int, pages: Pages) -> list[Pages]:
        """Forget a range, if it is still known, and return its parts that no other range covers."""
        if len(self._ranges) == (1 if handle in self._ranges else 0):  # There is no other range.
            self._tree = None
            self._ranges.pop(handle, None)
            return [pages]
        tree, self._tree = self._tree, None
        known = self._ranges.pop(handle, None) is not None
        if tree is None or not known:
            tree = _Tree([*self._ranges.values(), pages])
        tree.change(pages, -1)
        tree = self._tree = self._tree or tree
        return tree.gaps(pages)
