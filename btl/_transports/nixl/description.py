"""What a peer needs to reach some registered memory, and its form as bytes, which may come from anyone."""

import struct
import zlib
from functools import lru_cache
from itertools import pairwise
from typing import Annotated

import msgspec

from btl._core.regions import Access

_MAGIC = b"btln\x01"
_CHECKSUM_BYTES = 4
_MOST_BYTES_KEPT = 1 << 14
_Number = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 62)]


class Region(msgspec.Struct, array_like=True, frozen=True, gc=False):
    serial: _Number  # A later region of the same agent has a higher one.
    address: _Number
    nbytes: _Size
    access: Annotated[int, msgspec.Meta(ge=0, le=int(Access.ALL))]
    metadata: bytes  # NIXL's own, for this region alone.

    @property
    def end(self) -> int:
        return self.address + self.nbytes


class Description(msgspec.Struct, array_like=True, frozen=True):
    agent: Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]
    connection: bytes  # NIXL's own metadata, with no regions. It differs in an agent that was started again.
    gpu: Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)] | None  # None for host memory.
    regions: list[Region]  # In order of address.
    # The address, the size and the region's index of each run of bytes, in the order of the elements.
    runs: Annotated[list[tuple[_Number, _Size, _Number]], msgspec.Meta(min_length=1)]


_decoder = msgspec.msgpack.Decoder(Description)


def nixl_memory(gpu: int | None) -> tuple[str, int]:
    """NIXL's name for the kind of memory, and its device's number."""
    return ("DRAM", 0) if gpu is None else ("VRAM", gpu)


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little")


def encode(description: Description) -> bytes:
    body = msgspec.msgpack.encode(description)
    return _MAGIC + _checksum(body) + body


def _damaged(reason: object) -> ValueError:
    return ValueError(f"this description is damaged: {reason}")


def decode(data: object) -> Description:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"a description is the bytes from Nixl.describe, not {data!r:.80}")
    data = bytes(data)
    return _recent(data) if len(data) <= _MOST_BYTES_KEPT else _decode(data)


def _decode(data: bytes) -> Description:
    if not data.startswith(_MAGIC):
        raise ValueError("these bytes are not a description: they must come from Nixl.describe")
    body = data[len(_MAGIC) + _CHECKSUM_BYTES :]
    if not data.startswith(_checksum(body), len(_MAGIC)):
        raise _damaged("it was cut short or changed on the way")
    try:
        description = _decoder.decode(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _damaged(error) from None
    regions = description.regions
    if any(first.end > second.address for first, second in pairwise(regions)):
        raise _damaged("its regions overlap")
    for address, nbytes, index in description.runs:
        if not (index < len(regions) and regions[index].address <= address <= regions[index].end - nbytes):
            raise _damaged("some of its bytes lie outside its regions")
    return description


_recent = lru_cache(64)(_decode)  # Tensors that are reused have the same description each time.


class _Metadata:
    """Reads NIXL's metadata, in which each field is a tag, a size, the bytes and a bar."""

    def __init__(self, data: bytes, agent: str) -> None:
        self._data, self._at = data, 0
        self._skip(b"nixlSerDes|")
        self.expect(b"Agent", agent.encode())

    def require(self, is_so: object) -> None:
        if not is_so:
            raise _damaged("its NIXL metadata says something else, or is in a format that btl does not know")

    def _skip(self, text: bytes) -> None:
        self.require(self._data.startswith(text, self._at))
        self._at += len(text)

    def field(self, tag: bytes) -> bytes:
        self._skip(tag)
        start = self._at + 8
        self._at = start + int.from_bytes(self._data[self._at : start], "little")
        self.require(start < self._at < len(self._data))
        self._skip(b"|")
        return self._data[start : self._at - 1]

    def number(self, tag: bytes) -> int:
        return int.from_bytes(self.field(tag), "little")

    def expect(self, tag: bytes, value: bytes) -> None:
        self.require(self.field(tag) == value)

    def end(self) -> None:
        self.require(self._at == len(self._data))


def check_connection(description: Description) -> None:
    """NIXL believes its metadata, and uses numbers from it as indexes. So each is checked before it is loaded."""
    metadata = _Metadata(description.connection, description.agent)
    metadata.require(count := metadata.number(b"Conns"))
    for _ in range(count):
        metadata.field(b"t")
        metadata.field(b"c")
    metadata.expect(b"", b"MemSection")
    metadata.expect(b"nixlSecElms", bytes(8))
    metadata.end()


def check_region(description: Description, region: Region) -> None:
    metadata = _Metadata(region.metadata, description.agent)
    metadata.expect(b"Conns", bytes(8))
    metadata.expect(b"", b"MemSection")
    extent = struct.pack("<QQQ", region.address, region.nbytes, description.gpu or 0)
    metadata.require(count := metadata.number(b"nixlSecElms"))
    for _ in range(count):
        metadata.field(b"bknd")
        metadata.expect(b"nixlDList", b"nixlSDList")
        metadata.expect(b"t", struct.pack("<I", description.gpu is not None))
        metadata.expect(b"n", struct.pack("<Q", 1))
        entry = metadata.field(b"")
        metadata.require(entry.startswith(extent) and entry != extent)  # The backend's key follows.
    metadata.end()
