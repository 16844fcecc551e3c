"""What follows from where some memory lies, and a store for it, since reused tensors stay where they are."""

import errno
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from btl._core.errors import TransportError
from btl._core.regions import Access
from btl._transports.common.runs import check_apart, in_segments, paired, segments_of
from btl._transports.nixl.description import Description, nixl_memory
from btl._transports.nixl.device import NixlState, OwnRegion

MOST_BYTES_KEPT = 4 << 20
_BYTES_A_RUN = 512  # Roughly, with the Python objects that go with it.
_RUN = struct.Struct("qq")

# For each registration or block, its packed runs and then its regions. A region equals only itself, so memory that
# was registered anew has another place.
Place = tuple[tuple[Any, ...], ...]
Part = tuple[int, int, OwnRegion]  # An address, a size, and the region that they lie in.


def place_of(memory: Any, state: NixlState) -> Place:
    """This is never remembered, so memory that was released, has changed or is another pool's is always refused."""
    place = []
    for each in memory if isinstance(memory, (list, tuple)) else [memory]:
        segments, runs = segments_of(each, state.full_name), getattr(each, "runs", None)
        entry = [_RUN.pack(each.address, each.nbytes) if runs is None else runs.tobytes()]
        for segment in segments:
            entry.append(state.region_of(segment.key))
        place.append(tuple(entry))
    return tuple(place)


def parts_of(place: Place) -> list[Part]:
    parts = [part for runs, *regions in place for part in in_segments(_RUN.iter_unpack(runs), regions)]
    if len({region.gpu for _, _, region in parts}) != 1:
        raise ValueError("give at least one registration or block, all in host memory or all on one GPU")
    return parts


def descriptors(agent: Any, gpu: int | None, runs: Iterable[tuple[int, int]]) -> Any:
    kind, number = nixl_memory(gpu)
    return agent.get_xfer_descs([(address, nbytes, number) for address, nbytes in runs], kind)


class Plan(NamedTuple):
    """A put or get that has passed its checks. It has addresses and no peer's keys, so a reload does not outdate it."""

    remote: Description
    here: Any  # NIXL's descriptors, of the same sizes in both lists.
    there: Any
    keys: dict[int, Any]  # Those of the local regions, by their identity.
    what: str


def plan_for(agent: Any, is_put: bool, place: Place, remote: Description, pool_name: str) -> Plan:
    import numpy

    for runs, *_ in place:
        if not is_put and len(runs) > _RUN.size:
            check_apart(numpy.frombuffer(runs, "int64").reshape(-1, 2))
    parts = parts_of(place)
    regions = {region for _, _, region in parts}
    if (nbytes := sum(part[1] for part in parts)) != (theirs := sum(run[1] for run in remote.runs)):
        raise ValueError(f"this memory has {nbytes} bytes of elements, and the peer's has {theirs}")
    # NIXL checks no access, and writing to read-only pages would crash the process that has them.
    needed = Access.REMOTE_WRITE if is_put else Access.REMOTE_READ
    if not all(region.access & needed.value for region in remote.regions):
        raise TransportError(f"the peer's memory was not registered for {needed.name}", status=errno.EACCES)
    if not (is_put or all(region.access & Access.LOCAL_WRITE.value for region in regions)):
        raise TransportError("the target was not registered for LOCAL_WRITE", status=errno.EACCES)
    pieces = list(paired(parts, remote.runs))
    action = f"put of {nbytes} bytes to" if is_put else f"get of {nbytes} bytes from"
    return Plan(
        remote,
        descriptors(agent, parts[0][2].gpu, ((piece[0], piece[-1]) for piece in pieces)),
        descriptors(agent, remote.gpu, ((piece[2], piece[-1]) for piece in pieces)),
        {id(region.key): region.key for region in regions},
        f"the {action} {remote.agent!r} on {pool_name}",
    )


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
