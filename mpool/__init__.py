"""Registered (pinned) memory: a registration cache, pools, and a teardown that never calls an unloaded transport."""

import sys as _sys

if _sys.platform != "linux":
    raise ImportError(f"mpool runs on Linux only, and this is {_sys.platform}.")

from mpool._batch import Batch
from mpool._block import Block
from mpool._c_api import get_include
from mpool._errors import (
    FinalizedError,
    InvalidFreeError,
    InvalidReleaseError,
    LimitError,
    MpoolError,
    RegistrationError,
    TransportGoneError,
    UnknownNameError,
)
from mpool._native.layout import BLOCK_DOMAIN, REGION_DOMAIN
from mpool._pool import Pool
from mpool._registration import Registration
from mpool._runtime import Runtime
from mpool._segments import Segment
from mpool._sharing import SharedBlock
from mpool._stats import Stats

__all__ = [
    "BLOCK_DOMAIN",
    "REGION_DOMAIN",
    "Batch",
    "Block",
    "FinalizedError",
    "InvalidFreeError",
    "InvalidReleaseError",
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
