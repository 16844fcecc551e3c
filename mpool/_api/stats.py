"""Figures, by name."""

from collections.abc import Iterator, Mapping


class Stats(Mapping[str, int]):
    """A snapshot. Read a figure as `stats.hits` or as `stats["hits"]`."""

    __slots__ = ("_figures",)

    def __init__(self, figures: Mapping[str, int]) -> None:
        self._figures = dict(figures)

    def __getitem__(self, name: str) -> int:
        return self._figures[name]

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
