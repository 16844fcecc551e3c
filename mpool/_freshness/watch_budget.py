"""The bound on how many mappings watching may add to the process.

Linux merges neighbouring anonymous mappings, but not a watched one with an unwatched one. So each edge of a watch can
add one mapping, and the two sides often stay apart after the watch has ended. We therefore count edges, from the start
of a watch until no mapping begins or ends there any more.
"""

import time

from mpool._freshness.mappings import Mappings
from mpool._native.layout import ProcessTables

_RECOUNT_SECONDS = 1.0


class WatchBudget:
    """The monitor's lock guards it."""

    def __init__(self, header: ProcessTables) -> None:
        self._header = header
        self._edges: set[int] = set()
        self._added_since_count = 0
        self._counted_at = -_RECOUNT_SECONDS

    def admit(self, extent: tuple[int, int], limit: int) -> bool:
        """Counts the edges of a watch, if there is room for them."""
        new = set(extent) - self._edges
        if new and len(self._edges) + len(new) + self._header.new_watch_edges > limit:
            return False
        self._edges |= new
        self._added_since_count += len(new)
        self._header.spare_watch_edges = limit - len(self._edges)
        return True

    def is_recount_due(self) -> bool:
        """A count looks at every mapping, so a process that stays at the limit must not make one at each miss."""
        has_changed_much = 8 * self._added_since_count >= len(self._edges)
        return has_changed_much or time.monotonic() - self._counted_at >= _RECOUNT_SECONDS

    def expire_count(self) -> None:
        self._counted_at = -_RECOUNT_SECONDS

    def recount(self, mappings: Mappings) -> None:
        """Forgets the edges that are gone, and those that events made. The caller then admits each watch again."""
        self._header.new_watch_edges = self._added_since_count = 0
        self._counted_at = time.monotonic()
        if self._edges:
            areas = mappings.areas(min(self._edges) - 1, max(self._edges) + 1)
            self._edges &= {edge for area in areas if area.is_private_anonymous for edge in area[:2]}
