"""Reads JSON that must have a declared shape."""

import json
from typing import Annotated, Any, TypeVar

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]
Seconds = Annotated[float, msgspec.Meta(ge=0, lt=1e12)]
_Shape = TypeVar("_Shape")


def _whole_number(digits: str) -> int:
    if abs(number := int(digits)) >> 96:  # Sums may pass 64 bits, which is as far as msgspec's bounds go.
        raise ValueError(f"the number {digits:.40} is too large")
    return number


# msgspec's own parser refuses the lone surrogates that stand for a file name's odd bytes.
parse = json.JSONDecoder(parse_int=_whole_number).decode


def checked(value: Any, shape: type[_Shape]) -> _Shape:
    """Returns parsed JSON in that shape, or raises a ValueError that says where it differs."""
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None
