"""Registered (pinned) memory: a registration cache, pools, and a teardown that never calls an unloaded transport.

`BLOCK_DOMAIN` is the domain under which tracemalloc's snapshots show blocks.

`REGION_DOMAIN` is the domain under which tracemalloc's snapshots show pinned regions.
"""

import sys as _sys

if _sys.platform != "linux":
    raise ImportError(f"mpool runs on Linux only, and this is {_sys.platform}.")

from mpool._api.batch import Batch
from mpool._api.block import Block
from mpool._api.heap import Heap
from mpool._api.inventory import Inventory, InventoryRow
from mpool._api.pool import Pool
from mpool._api.registration import Registration
from mpool._api.runtime import Runtime
from mpool._api.runtime import observer_sources as _observer_sources
from mpool._api.stats import Stats
from mpool._base.errors import (
    FinalizedError,
    InvalidFreeError,
    InvalidReleaseError,
    LimitError,
    MpoolError,
    RegistrationError,
    TransportGoneError,
    UnknownNameError,
)
from mpool._base.package import get_include
from mpool._cache.segments import Segment
from mpool._heap.sharing import SharedBlock
from mpool._native.layout import BLOCK_DOMAIN, REGION_DOMAIN
from mpool._tools.recording import recorder_for as _recorder_for

_observer_sources.append(_recorder_for)

__all__ = [
    "BLOCK_DOMAIN",
    "REGION_DOMAIN",
    "Batch",
    "Block",
    "FinalizedError",
    "Heap",
    "InvalidFreeError",
    "InvalidReleaseError",
    "Inventory",
    "InventoryRow",
    "LimitError",
    "MpoolError",
    "Pool",
    "Registration",
    "RegistrationError",
    "Runtime",
    "Segment",
    "SharedBlock",
    "Stats",
    "TransportGoneError",
    "UnknownNameError",
    "get_include",
]
