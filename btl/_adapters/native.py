"""A native transport: a shared library that is mapped only from open() to unload().

A call into a library that has been unmapped crashes the process. So a device drops its function pointers when it
closes, the component closes its devices before it unmaps, and a library that failed to close is never unmapped.
"""

import _ctypes
import ctypes
import errno
import os
import struct
from array import array
from collections.abc import Sequence
from typing import Literal

from btl._adapters import abi
from btl._core.bits import PAGE, has_any
from btl._core.contract import Component, Device, check_component_name
from btl._core.errors import TransportError, UnavailableError, closed_error, describe_errno, from_errno
from btl._core.interrupts import call_into
from btl._core.native_calls import NativeCalls
from btl._core.regions import Access, Key, Request, check_range, split_memory

_REQUEST_BYTES = ctypes.sizeof(abi.CRequest)
_ELF64_HEADER = struct.Struct("=5s35xQ10xHH2x")  # magic and class, e_shoff, e_shentsize, e_shnum


def _threading_level(flags: int) -> Literal["caller", "serialized", "concurrent"]:
    if has_any(flags, abi.SERIALIZED):
        return "serialized"
    return "concurrent" if has_any(flags, abi.CONCURRENT) else "caller"


class _NativeDevice(Device):
    def __init__(self, transport: str, table: abi.CComponent, described: abi.CDevice) -> None:
        flags, memory = described.flags, described.memory or abi.MEMORY_BITS["host"]
        by_address = has_any(flags, abi.BY_ADDRESS)
        super().__init__(
            described.name.decode(errors="replace"),
            active_ports=described.active_ports,
            alignment=described.alignment or (1 if by_address else PAGE),
            overlap=not has_any(flags, abi.NO_OVERLAP | abi.BY_ADDRESS),
            by_address=by_address,
            max_region_bytes=described.max_region_bytes or None,
            max_regions=described.max_regions or None,
            access=(described.access & int(Access.ALL)) if described.access else Access.ALL,
            memory=[kind for kind, bit in abi.MEMORY_BITS.items() if has_any(memory, bit)],
            threading=_threading_level(flags),
        )
        self._full_name = f"{transport}:{self.name}"
        self._context = ctypes.c_void_p(described.context)
        self._reg, self._dereg = table.reg, table.dereg
        pointers = (
            ctypes.cast(each, ctypes.c_void_p).value or 0 for each in (table.reg, table.dereg, self._context)
        )
        self._words = array("Q", pointers)

    def _native_calls(self) -> NativeCalls:
        return NativeCalls(self._words, self._register_error, self._finish_deregister, *_METHODS)

    @property
    def is_closed(self) -> bool:
        return self._reg is None

    def register(self, request: Request) -> Key:
        address, nbytes, access, memory = request
        check_range(address, nbytes)
        kind, number = split_memory(memory)
        asked, key = (
            abi.CRequest(_REQUEST_BYTES, address, nbytes, access, abi.MEMORY_BITS[kind], number),
            abi.CKey(),
        )
        if (reg := self._reg) is None:
            raise closed_error(self._full_name)
        returned: list[int] = []
        try:
            if not (status := call_into(returned, reg, self._context, asked, key)):
                return Key(key[0], key[1], key[2])
        except BaseException:
            if returned == [0] and (dereg := self._dereg):
                dereg(self._context, key)
            raise
        raise self._register_error(request, abs(status))

    def _register_error(self, request: Request, number: int) -> TransportError:
        if self.is_closed:
            return closed_error(self._full_name)
        return from_errno(
            f"{self._full_name} cannot register {request.nbytes} bytes at {request.address:#x}", number
        )

    def deregister(self, key: Key) -> None:
        if (dereg := self._dereg) is None:
            raise closed_error(self._full_name)
        if not isinstance(key, Key):
            raise TransportError(f"{key!r} is not a key of {self._full_name}", status=errno.EINVAL)
        self._finish_deregister(key, abs(dereg(self._context, abi.CKey(*key))))

    def _finish_deregister(self, key: Key, failure: int) -> None:
        if failure:
            raise from_errno(f"{self._full_name} cannot deregister {key}", failure)

    def close(self) -> None:
        self._reg = self._dereg = None
        self._words[0] = self._words[1] = 0


# As they were before any program could wrap them.
_METHODS = _NativeDevice.register, _NativeDevice.deregister


def _is_cut_short(path: str) -> bool:
    """Whether the file is half written or half copied. The loader would die of SIGBUS on it."""
    try:
        with open(path, "rb") as file:
            magic, sections_at, section_bytes, sections = _ELF64_HEADER.unpack(file.read(_ELF64_HEADER.size))
            end = sections_at + section_bytes * sections
            return bool(magic == b"\x7fELF\x02" and end > os.fstat(file.fileno()).st_size)
    except (OSError, struct.error):
        return False  # dlopen says what is wrong.


class _NativeComponent(Component):
    def __init__(self, path: str, options: bytes) -> None:
        self.path, self._options = path, options
        self._library: int | None = None  # The handle from dlopen, while the library is mapped.
        self._table: abi.CComponent | None = None  # Set only while open.
        self._state = ctypes.c_void_p()
        self._described: list[abi.CDevice] = []
        self._devices: list[_NativeDevice] = []
        try:
            self.name = check_component_name(self._load().name.decode(errors="replace"))
        except ValueError as error:
            raise self._unusable(error) from None
        finally:
            self.unload()

    def _unusable(self, reason: object) -> UnavailableError:
        return UnavailableError(f"cannot use {self.path} as a transport: {reason}")

    def _load(self) -> abi.CComponent:
        if self._library is None:
            if _is_cut_short(self.path):
                raise ValueError("the file is cut short. Build or copy it again")
            try:
                self._library = _ctypes.dlopen(self.path, os.RTLD_NOW | os.RTLD_LOCAL)
            except OSError as error:
                raise ValueError(str(error).removeprefix(f"{self.path}: ")) from None
        try:
            symbol = _ctypes.dlsym(self._library, abi.SYMBOL)
        except OSError:
            raise ValueError(
                f"it does not export {abi.SYMBOL}. Include btl.h, and define a `const btl_component` "
                "of that name"
            ) from None
        return abi.read_component(symbol)

    def open(self) -> Sequence[Device]:
        try:
            table = self._table or self._open_library()
            # A teardown that failed half way leaves the library open and some devices closed.
            if not self._devices or any(device.is_closed for device in self._devices):
                self._drop_devices()
                self._devices = [_NativeDevice(self.name, table, each) for each in self._described]
            if len({device.name for device in self._devices}) < len(self._devices):
                raise ValueError("open gave two devices with the same name")
        except BaseException as error:
            self.unload()
            if isinstance(error, ValueError):
                raise self._unusable(error) from None
            raise
        return list(self._devices)

    def _open_library(self) -> abi.CComponent:
        table = self._load()
        self._state, devices, count = ctypes.c_void_p(), abi.DeviceList(), ctypes.c_size_t()
        returned: list[int] = []
        try:
            status = abs(call_into(returned, table.open, self._options, self._state, devices, count))
        finally:
            if returned == [0]:
                # Recorded even after Ctrl-C, so that `unload` closes the library before it unmaps it.
                self._table = table
        if status:
            raise UnavailableError(
                f"{self.name} is unavailable: open({os.fsdecode(self._options)!r}) in {self.path} failed: "
                f"{describe_errno(status)}. Check its options and its hardware.",
                status=status,
            )
        if count.value and not devices:
            raise ValueError(f"open gave a count of {count.value} but no devices")
        self._described = [abi.read_device(devices[index]) for index in range(count.value)]
        return table

    def _drop_devices(self) -> None:
        for device in self._devices:
            device.close()
        self._devices = []

    def close(self) -> None:
        self._drop_devices()
        table, self._table = self._table, None
        if table is not None:
            # If `close` fails or is interrupted, the library's threads may still run. The handle is then
            # lost on purpose, so that the library is never unmapped.
            library, self._library = self._library, None
            if status := table.close(self._state):
                raise from_errno(f"{self.name} failed to close", abs(status))
            self._library = library

    def unload(self) -> None:
        self.close()
        library, self._library = self._library, None
        if library is not None:
            _ctypes.dlclose(library)

    def after_fork(self) -> None:
        # The child does not call dlclose, which would run the library's destructors on the parent's behalf.
        self._drop_devices()
        self._table = self._library = None


def from_library(path: str | os.PathLike[str], *, options: str = "") -> Component:
    """Load a transport that was written against `btl.h`. `options` goes to its `open`.

    The library is mapped now only to read its name, and then again from `open()` until `unload()`. Raises
    `UnavailableError` if the file is no such library.
    """
    if not isinstance(options, str):
        raise TypeError(f"options must be a string, not {options!r}")
    name = os.fsdecode(path)
    if not name or "\0" in name + options:
        raise ValueError("the path cannot be empty, and neither it nor the options can hold a NUL character")
    # A bare name that is no file here is left to the loader's search path. The rest must survive a chdir.
    if "/" in name or os.path.exists(name):
        name = os.path.abspath(name)
    return _NativeComponent(name, os.fsencode(options))


def get_include() -> str:
    """Return the folder that holds `btl.h`."""
    return os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def library_path(component: Component) -> str | None:
    """Return the file of a transport that came from `from_library`, or None for any other."""
    return component.path if isinstance(component, _NativeComponent) else None
