"""Figures, by name."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, NamedTuple


class Figure(NamedTuple):
    meaning: str
    only_grows: bool = False


class Stats(Mapping[str, int]):
    """A snapshot of the figures of a runtime, a pool or a heap. Read one as `stats.hits` or as `stats["hits"]`."""

    __slots__ = ("_figures",)

    hits: Annotated[int, Figure("Requests that needed no new region", True)]
    misses: Annotated[int, Figure("Requests that registered a region", True)]
    uncacheable: Annotated[int, Figure("Misses whose region could not be kept idle", True)]
    evictions: Annotated[int, Figure("Idle regions given up for a limit", True)]
    invalidations: Annotated[int, Figure("Regions that went stale", True)]
    deregister_failures: Annotated[int, Figure("Regions that the device could not deregister", True)]
    regions: Annotated[int, Figure("Regions registered now")]
    registered_bytes: Annotated[int, Figure("Bytes registered now")]
    held_bytes: Annotated[int, Figure("Registered bytes of live registrations and blocks")]
    idle_bytes: Annotated[int, Figure("Registered bytes that only the cache keeps")]
    viewed_bytes: Annotated[int, Figure("Registered bytes that only views keep")]
    peak_registered_bytes: Annotated[int, Figure("The most bytes registered at once")]
    total_registered_bytes: Annotated[int, Figure("Bytes ever registered", True)]
    blocks: Annotated[int, Figure("Live blocks")]
    chunks: Annotated[int, Figure("The mappings that blocks come from")]
    spans: Annotated[int, Figure("Blocks and free runs in the chunks")]
    requested_bytes: Annotated[int, Figure("Bytes in live blocks, as asked for")]
    peak_requested_bytes: Annotated[int, Figure("The most bytes in live blocks at once")]
    total_requested_bytes: Annotated[int, Figure("Bytes ever allocated", True)]
    reserved_bytes: Annotated[int, Figure("Bytes in chunks")]
    peak_reserved_bytes: Annotated[int, Figure("The most bytes in chunks at once")]
    total_reserved_bytes: Annotated[int, Figure("Bytes ever mapped for chunks", True)]
    largest_free_bytes: Annotated[int, Figure("The largest block that fits without growing")]
    quarantined_bytes: Annotated[int, Figure("Bytes of freed blocks that checking keeps from reuse")]
    set_aside_bytes: Annotated[
        int, Figure("Bytes of freed blocks that are set aside, or wait for a transfer")
    ]

    def __init__(self, figures: Mapping[str, int]) -> None:
        self._figures = dict(figures)

    def __getitem__(self, name: str) -> int:
        return self._figures[name]

    if not TYPE_CHECKING:  # A type checker sees only the names above, and so catches a misspelt one.

        def __getattr__(self, name: str) -> int:
            if name.startswith("_"):
                raise AttributeError(name)
            if name not in self._figures:
                raise AttributeError(f"there is no figure {name!r}; there are {', '.join(self._figures)}")
            return self._figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        return f"Stats({', '.join(f'{name}={value}' for name, value in self._figures.items())})"


FIGURES: Mapping[str, Figure] = {name: hint.__metadata__[0] for name, hint in Stats.__annotations__.items()}
LARGEST_FREE = "largest_free_bytes"


def combined(parts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """The sums of the figures, but the most of `largest_free_bytes`."""
    totals = Counter[str]()
    for figures in parts:
        for name, value in figures.items():
            totals[name] = max(totals[name], value) if name == LARGEST_FREE else totals[name] + value
    return totals
