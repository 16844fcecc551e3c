"""What follows from where some memory lies, and a store for it, since reused tensors stay where they are."""

import errno
import struct
from collections.abc import Sequence
from typing import Any

from btl._core.bits import has_all
from btl._core.errors import TransportError
from btl._core.regions import Access
from btl._transports.common.runs import check_apart, in_segments, paired, segments_of
from btl._transports.common.transfer import words_for
from btl._transports.nixl.description import Description, nixl_memory
from btl._transports.nixl.device import NixlState, OwnRegion

MOST_BYTES_KEPT = 4 << 20
_BYTES_A_RUN = 512  # Roughly, with the Python objects that go with it.
_RUN = struct.Struct("qq")

# For each registration or block, its packed runs and then its regions. A region equals only itself, so memory that
# was registered anew has another place.
Place = tuple[tuple[Any, ...], ...]
Part = tuple[int, int, OwnRegion]  # An address, a size, and the region that they lie in.


def listed(memory: Any) -> Sequence[Any]:
    return memory if isinstance(memory, (list, tuple)) else [memory]


def keepers_of(memories: Sequence[Any]) -> list[object]:
    """A block needs none, since only `free` ends it, and that takes `after=`."""
    return [each._keepers() for each in memories if hasattr(each, "_keepers")]


def place_of(memories: Sequence[Any], state: NixlState) -> Place:
    """This is never remembered, so memory that was released, has changed or is another pool's is always refused."""
    place = []
    for each in memories:
        segments, runs = segments_of(each, state.full_name), getattr(each, "runs", None)
        entry = [_RUN.pack(each.address, each.nbytes) if runs is None else runs.tobytes()]
        for segment in segments:
            entry.append(state.region_of(segment.key))
        place.append(tuple(entry))
    return tuple(place)


def parts_of(place: Place) -> list[Part]:
    parts: list[Part] = []
    for runs, *regions in place:
        parts += in_segments(_RUN.iter_unpack(runs), regions)
    if len({region.gpu for _, _, region in parts}) != 1:
        raise ValueError("give at least one registration or block, all in host memory or all on one GPU")
    return parts


def descriptors(
    agent: Any, gpu: int | None, runs: Sequence[Sequence[Any]], address_at: int, size_at: int
) -> Any:
    """NIXL's list for these runs. Each has its address and its size at the given places."""
    kind, number = nixl_memory(gpu)
    return agent.get_xfer_descs([(run[address_at], run[size_at], number) for run in runs], kind)


class Plan:
    """How our memory and a peer's pair up, for puts and gets alike.

    It has addresses and no peer's keys, so a reload does not outdate it.
    """

    def __init__(self, agent: Any, place: Place, remote: Description, pool_name: str) -> None:
        self._place, self.remote, self._pool_name = place, remote, pool_name
        parts = parts_of(place)
        self._nbytes, theirs = (sum([run[1] for run in runs]) for runs in (parts, remote.runs))
        if self._nbytes != theirs:
            raise ValueError(f"this memory has {self._nbytes} bytes of elements, and the peer's has {theirs}")
        self.regions = {id(region.key): region for _, _, region in parts}  # As in `NixlState`.
        pieces = list(paired(parts, remote.runs))
        self.here = descriptors(agent, parts[0][2].gpu, pieces, 0, -1)
        self.there = descriptors(agent, remote.gpu, pieces, 2, -1)
        self.allowed: dict[
            bool, str
        ] = {}  # By `is_put`, the words for each transfer that has passed its checks.

    def allow(self, is_put: bool) -> str:
        import numpy

        # NIXL checks no access, and writing to read-only pages would crash the process that has them.
        needed = Access.REMOTE_WRITE if is_put else Access.REMOTE_READ
        if not all(has_all(region.access, needed) for region in self.remote.regions):
            raise TransportError(
                f"the peer's memory was not registered for {needed.name}", status=errno.EACCES
            )
        if not is_put:
            for runs, *_ in self._place:
                if len(runs) > _RUN.size:
                    check_apart(numpy.frombuffer(runs, "int64").reshape(-1, 2))
            if not all(has_all(region.access, Access.LOCAL_WRITE) for region in self.regions.values()):
                raise TransportError("the target was not registered for LOCAL_WRITE", status=errno.EACCES)
        what = f"{words_for(is_put, self._nbytes)} {self.remote.agent!r} on {self._pool_name}"
        return self.allowed.setdefault(is_put, what)


class Recent(dict[object, Any]):
    """Results by their inputs. It is emptied when it is full, so that a hit has no order to keep up."""

    _nbytes = 0

    def keep(self, inputs: object, result: object, description: bytes, runs: int) -> None:
        if (nbytes := len(description) + runs * _BYTES_A_RUN) <= MOST_BYTES_KEPT:
            if self._nbytes + nbytes > MOST_BYTES_KEPT:
                self.clear()
                self._nbytes = 0
            self._nbytes += nbytes
            self[inputs] = result
