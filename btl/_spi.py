"""Everything private in btl that mpool may use. The two are released together, so none of it is promised."""

# Each import here is an export.
# ruff: noqa: F401
# mypy: implicit-reexport

import typing as _typing

from btl._core.bits import PAGE
from btl._core.contract import (
    charges_the_user,
    check_component_name,
    checked_devices,
    is_charged,
    is_shipped,
    keeps_idle_for_owners,
    resume_deregister_of,
    set_devices_in_use,
    take_close_callbacks,
)
from btl._core.descriptor import DESCRIPTOR_MARK, Descriptor
from btl._core.errors import did_you_mean
from btl._core.fork import run_each
from btl._core.interrupts import RLock, call_into, when_dropped
from btl._core.native_calls import NativeCalls, native_calls_of
from btl._core.regions import parse_memory
from btl._core.registry import Selection, is_optional, make, on_demand
from btl._core.snapshots import items_of
from btl._core.traits import check_traits
from btl._transports import BY_NAME_ONLY, DEFAULTS
from btl._transports.common.cuda_driver import NOT_READY, Allocation, Driver, driver_in_use
from btl._transports.common.system_library import SystemLibrary
from btl._transports.cuda.fences import Fence, Fences, fences_of

if _typing.TYPE_CHECKING:
    from btl._adapters.native import library_path
    from btl._core.discovery import RULES, as_hints, component_rejections, device_rejections, offered_by, show
    from btl._transports.simulated.component import (
        keep_idle_for_owners,
        lasting_deregister_failures,
        live_region,
    )
    from btl._transports.simulated.device import next_serial
    from btl._transports.simulated.referee import Call, Region
else:
    # A program that only registers memory needs none of these, so it does not pay for the imports.
    _ON_DEMAND = {
        "RULES": "_core.discovery",
        "as_hints": "_core.discovery",
        "component_rejections": "_core.discovery",
        "device_rejections": "_core.discovery",
        "offered_by": "_core.discovery",
        "show": "_core.discovery",
        "library_path": "_adapters.native",
        "Call": "_transports.simulated.referee",
        "Region": "_transports.simulated.referee",
        "keep_idle_for_owners": "_transports.simulated.component",
        "lasting_deregister_failures": "_transports.simulated.component",
        "live_region": "_transports.simulated.component",
        "next_serial": "_transports.simulated.device",
    }

    def __getattr__(name):
        return on_demand(__name__, _ON_DEMAND, name)
