"""What a caller asks to register, once its arguments have been checked."""

from typing import Any, NamedTuple

from btl._spi import parse_memory
from mpool._api.block import Block
from mpool._api.element_order import RangeKeeper
from mpool._base.request import Options, checked_access, checked_granule, checked_mode, checked_range
from mpool._cache.cache import Cache
from mpool._freshness import buffers, owners
from mpool._heap.lease import Lease
from mpool._native.handles import Owner

Range = tuple[int, int]  # An address and a size.


class Keywords(NamedTuple):
    """The options of a register call, as they were given."""

    access: Any
    cache: Any
    permanent: Any
    granule: Any
    label: Any

    def checked(self, cache: Cache, readonly: bool, memory: str) -> Options:
        access, mode, permanent, granule, label = self
        if access is mode is granule is label is None and memory == "host" and not (readonly or permanent):
            return cache.defaults
        return Options(
            checked_access(cache.name, cache.access, access, readonly),
            checked_mode(mode, cache.defaults.cache),
            bool(permanent),
            checked_granule(granule),
            memory,
            cache.tables.ledger.names.label(label),
        )


class Asked(NamedTuple):
    own_bytes: Range
    cover: Range  # What is looked up: the same, or the entire base.
    kept: object
    owner: Owner
    options: Options


def exporter_of(value: object) -> object:
    exporter = Lease.of(value) if isinstance(value, Block) else buffers.as_exporter(value)
    owners.learn_type_of(exporter)
    return exporter


def ask_for_object(cache: Cache, value: object, whole: bool, keywords: Keywords) -> Asked:
    exporter, whole = exporter_of(value), whole or cache.by_address
    view = buffers.describe(exporter, with_gaps=whole)
    if not view.nbytes:
        raise ValueError(f"cannot register an empty {type(value).__name__}")
    base = buffers.describe_base(exporter, view) if whole else view
    options = keywords.checked(cache, view.readonly or base.readonly, view.memory)
    owner = owners.owner_of(exporter, base.address, base.nbytes, view.memory)
    return Asked((view.address, view.nbytes), (base.address, base.nbytes), base.kept, owner, options)


def owner_of_range(keeper: object, address: int, nbytes: int, memory: str) -> Owner:
    """A raw range has an owner if the object that the caller gave as `owner=` has one that contains it."""
    if keeper is None:
        return owners.RAW
    try:
        owner = owners.owner_of(buffers.as_exporter(keeper), address, nbytes, memory)
    except Exception:  # Any object may be given, just to be kept alive.
        return owners.RAW
    return owner if owners.is_known(owner) else owners.RAW


def ask_for_range(
    cache: Cache, address: Any, nbytes: Any, memory: Any, keeper: object, keywords: Keywords
) -> Asked:
    extent = checked_range(address, nbytes)
    options = keywords.checked(cache, False, parse_memory(memory))
    kept = None if keeper is None else RangeKeeper([keeper])
    return Asked(extent, extent, kept, owner_of_range(keeper, *extent, options.memory), options)
