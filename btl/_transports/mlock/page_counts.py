"""Which pages lie in at least one of a set of ranges.

A count for each page would make one large range slow, and a search through the ranges would make many ranges slow. So
their first pages and their ends are kept in two sorted lists. If n ranges have begun at some page, then every page from
there to the nth end is covered, whichever range that end belongs to, and however the ranges nest.
"""

from bisect import bisect_left, bisect_right, insort

Pages = tuple[int, int]  # The first page, and the one after the last.
_Index = tuple[list[int], list[int]]  # The first pages, and the ends.


def _gaps(firsts: list[int], ends: list[int], page: int, end: int) -> list[Pages]:
    found = []
    while page < end:
        begun = bisect_right(firsts, page)
        if begun and ends[begun - 1] > page:
            page = ends[begun - 1]
        else:
            stop = min(firsts[begun], end) if begun < len(firsts) else end
            found.append((page, stop))
            page = stop
    return found


class PageCounts:
    """Ranges by handle. An exception or a nested call at any point leaves the counts true.

    `_ranges` is the truth. Its index is taken away while it changes, so that whoever finds it missing builds another.
    """

    def __init__(self) -> None:
        self._ranges: dict[int, Pages] = {}
        self._index: _Index | None = None

    def _new_index(self) -> _Index:
        ranges = list(self._ranges.values())
        return sorted(first for first, _ in ranges), sorted(end for _, end in ranges)

    def add(self, handle: int, pages: Pages) -> None:
        index, self._index = self._index, None
        self._ranges[handle] = pages
        if index:
            for edges, edge in zip(index, pages, strict=True):
                insort(edges, edge)
        index = index or self._new_index()
        self._index = self._index or index

    def remove(self, handle: int, pages: Pages) -> list[Pages]:
        """Forget a range, if it is still known, and return its parts that no other range covers, in order."""
        index, self._index = self._index, None
        if self._ranges.pop(handle, None) and index:
            for edges, edge in zip(index, pages, strict=True):
                del edges[bisect_left(edges, edge)]
        index = index or self._new_index()
        gaps = _gaps(*(self._index or index), *pages)
        self._index = self._index or index
        return gaps
