"""What a device offers to compiled code that wants to call it without Python."""

from array import array
from collections.abc import Callable
from typing import NamedTuple

from btl._core.contract import Device
from btl._core.errors import TransportError
from btl._core.regions import Key, Request


class NativeCalls(NamedTuple):
    # A library's `reg`, `dereg` and `context`, which are zero once it is closed. The uring transport has one too.
    words: "array[int]"
    register_error: Callable[[Request, int], TransportError]  # What `register` raises for this errno.
    # What `deregister` does after this errno. It usually raises.
    finish_deregister: Callable[[Key, int], None]
    # The functions behind the device's two methods. A program may wrap those, and then it must see every call.
    register: object
    deregister: object

    @property
    def address(self) -> int:
        return self.words.buffer_info()[0]


def native_calls_of(device: Device) -> NativeCalls | None:
    describe = getattr(type(device), "_native_calls", None)
    return describe(device) if describe else None
