"""Everything private in btl that mpool may use. The two are released together, so none of it is promised."""

import typing as _typing

from btl._contract import (
    PAGE,
    check_component_name,
    check_traits,
    checked_devices,
    did_you_mean,
    parse_memory,
    resume_deregister_of,
    set_devices_in_use,
    take_close_callbacks,
)
from btl._interrupts import call_into
from btl._registry import DEFAULTS, Selection, is_optional, make

if _typing.TYPE_CHECKING:
    from btl._discovery import RULES, as_hints, component_rejections, device_rejections, offered_by, show
    from btl._library import library_path
    from btl._simulated import Call, Region, live_region, next_serial
else:
    # A program that only registers memory needs none of these, so it does not pay for the imports.
    _ON_DEMAND = {
        "RULES": "_discovery",
        "as_hints": "_discovery",
        "component_rejections": "_discovery",
        "device_rejections": "_discovery",
        "offered_by": "_discovery",
        "show": "_discovery",
        "library_path": "_library",
        "Call": "_simulated",
        "Region": "_simulated",
        "live_region": "_simulated",
        "next_serial": "_simulated",
    }

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"btl.{_ON_DEMAND[name]}"), name)


__all__ = [
    "DEFAULTS",
    "PAGE",
    "RULES",
    "Call",
    "Region",
    "Selection",
    "as_hints",
    "call_into",
    "check_component_name",
    "check_traits",
    "checked_devices",
    "component_rejections",
    "device_rejections",
    "did_you_mean",
    "is_optional",
    "library_path",
    "live_region",
    "make",
    "next_serial",
    "offered_by",
    "parse_memory",
    "resume_deregister_of",
    "set_devices_in_use",
    "show",
    "take_close_callbacks",
]
