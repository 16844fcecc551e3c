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


def as_bytes(data: object) -> bytes:
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise TypeError(f"a description is the bytes from Nixl.describe, not {data!r:.80}")
    return bytes(data)


def decode(data: object) -> Description:
    data = as_bytes(data)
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


def _field(tag: bytes, value: bytes) -> bytes:
    """In NIXL's metadata, each field is a tag, a size, the bytes and a bar."""
    return b"%b%b%b|" % (tag, len(value).to_bytes(8, "little"), value)


_REGIONS_FOLLOW = _field(b"", b"MemSection")
_NO_REGIONS = _REGIONS_FOLLOW + _field(b"nixlSecElms", bytes(8))
_NO_CONNECTIONS = _field(b"Conns", bytes(8)) + _REGIONS_FOLLOW
# The start of a list of one region, in host memory and on a GPU.
_ONE_REGION = [
    _field(b"nixlDList", b"nixlSDList")
    + _field(b"t", struct.pack("<I", kind))
    + _field(b"n", struct.pack("<Q", 1))
    for kind in (0, 1)
]


def _misleading() -> ValueError:
    return _damaged("its NIXL metadata says something else, or is in a format that btl does not know")


class _Metadata:
    """Reads NIXL's metadata. Whatever is known beforehand is compared whole, which is faster than parsing it."""

    def __init__(self, data: bytes, agent: str) -> None:
        self._data, self._at = data, 0
        self.expect(b"nixlSerDes|" + _field(b"Agent", agent.encode()))

    def expect(self, text: bytes) -> None:
        if not self._data.startswith(text, self._at):
            raise _misleading()
        self._at += len(text)

    def field(self, tag: bytes) -> bytes:
        start = self._at + len(tag) + 8
        value = self._data[start : start + int.from_bytes(self._data[start - 8 : start], "little")]
        if not value.strip(b"\0"):  # No name, key or count of ours is empty or zero.
            raise _misleading()
        self.expect(_field(tag, value))
        return value

    def end(self) -> None:
        if self._at != len(self._data):
            raise _misleading()


def check_connection(description: Description) -> None:
    """NIXL believes its metadata, and uses numbers from it as indexes. So each is checked before it is loaded."""
    metadata = _Metadata(description.connection, description.agent)
    for _ in range(int.from_bytes(metadata.field(b"Conns"), "little")):
        metadata.field(b"t")
        metadata.field(b"c")
    metadata.expect(_NO_REGIONS)
    metadata.end()


def check_region(description: Description, region: Region) -> None:
    metadata = _Metadata(region.metadata, description.agent)
    metadata.expect(_NO_CONNECTIONS)
    extent = struct.pack("<QQQ", region.address, region.nbytes, description.gpu or 0)
    for _ in range(int.from_bytes(metadata.field(b"nixlSecElms"), "little")):
        metadata.field(b"bknd")
        metadata.expect(_ONE_REGION[description.gpu is not None])
        entry = metadata.field(b"")
        if not entry.startswith(extent) or entry == extent:  # The backend's key follows.
            raise _misleading()
    metadata.end()
