"""Cutting a transfer into pieces that each lie in one region on each side, in the order of its elements."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

Here = TypeVar("Here")
There = TypeVar("There")

_BATCH = 1024


def segments_of(memory: Any, pool_name: str) -> Sequence[Any]:
    """The regions of a registration or a block in one pool."""
    if type(segments := getattr(memory, "segments", None)) is tuple:
        return segments
    if not isinstance(segments, Mapping):
        raise TypeError(f"this takes a registration or a block, not a {type(memory).__name__}. Pin it first.")
    if pool_name not in segments:
        raise ValueError(f"this block is not registered with {pool_name}")
    return tuple(segments[pool_name])


def check_apart(runs: Any) -> None:
    """Takes the array of one object's runs, which has two or more."""
    starts = runs[:, 0].copy()
    starts.sort()
    if (starts[1:] - starts[:-1]).min() < runs[0, 1]:
        raise ValueError("cannot get into this object: its elements share memory, as after expand()")


def runs_of(memory: Any, *, is_target: bool = False) -> tuple[int, Iterable[Sequence[int]]]:
    """The total size of a registration's or a block's elements, and the address and size of each run of them."""
    runs = getattr(memory, "runs", None)
    if runs is None or len(runs) == 1:
        return memory.nbytes, [(memory.address, memory.nbytes)]
    nbytes = len(runs) * int(runs[0, 1])  # The runs of one object are all of one size.
    if is_target:
        check_apart(runs)
    # A transposed matrix has a run for each element, and as Python objects those would take ten times the room.
    batches = (runs[start : start + _BATCH].tolist() for start in range(0, len(runs), _BATCH))
    return nbytes, chain.from_iterable(batches)


def in_segments(runs: Iterable[Sequence[int]], segments: Sequence[Any]) -> Iterator[tuple[int, int, Any]]:
    """Gives the address, size and segment of each part of the runs. Segments are in order, and may overlap."""
    for address, nbytes in runs:
        end = address + nbytes
        for segment in segments:
            if (stop := min(end, segment.address + segment.nbytes)) > address:
                yield address, stop - address, segment
                address = stop


def paired(
    local: Iterable[tuple[int, int, Here]], remote: Iterable[tuple[int, int, There]], cap: int | None = None
) -> Iterator[tuple[int, Here, int, There, int]]:
    """Cuts two lists of (address, size, region) at each other's edges. `remote` must be no shorter in bytes.

    It gives the local address and region, the remote address and region, and the size of each piece.
    """
    parts, room = iter(remote), 0
    for address, left, here in local:
        while left:
            if not room:
                target, room, there = next(parts)
            nbytes = min(left, room, cap or left)
            yield address, here, target, there, nbytes
            address, left, target, room = address + nbytes, left - nbytes, target + nbytes, room - nbytes
