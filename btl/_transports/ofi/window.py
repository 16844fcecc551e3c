"""What a peer needs to reach registered memory, and its form as bytes."""

import operator
import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

from btl._core.bits import ADDRESS_LIMIT

_MAGIC = b"btlw\x01"
_HEADER = struct.Struct("<5sBHIIB")  # magic, provider's length, address's length, spans, pid, access
_SPAN = struct.Struct("<QQQ")
MAX_ADDRESS_BYTES = 512


class Peer(NamedTuple):
    provider: str
    address: bytes
    pid: int


class Span(NamedTuple):
    """Bytes under one key. `address` is what the provider wants: a virtual address or an offset."""

    address: int
    nbytes: int
    key: int


class Target(NamedTuple):
    """The contents of a `Window`, which programs never see."""

    peer: Peer
    access: int
    spans: tuple[Span, ...]

    def spans_between(self, start: int, stop: int) -> Iterator[Span]:
        """Give the spans that cover the bytes from offset `start` up to offset `stop`."""
        position = 0
        for address, nbytes, key in self.spans:
            first, last = max(start, position), min(stop, position + nbytes)
            if first < last:
                yield Span(address + first - position, last - first, key)
            position += nbytes


class Window:
    """A range of a peer's memory, with the peer's address and keys. It keeps nothing registered.

    It comes from `Endpoint.expose`, travels as `bytes(window)`, and is sliced by bytes as `window[start:stop]`.
    """

    def __init__(self, peer: Peer, access: int, spans: tuple[Span, ...]) -> None:
        self._target = Target(peer, access, spans)

    @property
    def nbytes(self) -> int:
        """The size of its elements, without any gaps between them."""
        return sum(span.nbytes for span in self._target.spans)

    def __getitem__(self, part: slice) -> Self:
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise TypeError(f"a window is sliced by bytes, as window[start:stop], not with {part!r:.80}")
        nbytes = self.nbytes
        start = 0 if part.start is None else operator.index(part.start)
        stop = nbytes if part.stop is None else operator.index(part.stop)
        # Unlike a list's, a slice that is out of range is refused: clipping would hide a wrong offset.
        if not 0 <= start < stop <= nbytes:
            raise ValueError(f"[{start}:{stop}] is empty or outside a window of {nbytes} bytes")
        return type(self)(
            self._target.peer, self._target.access, tuple(self._target.spans_between(start, stop))
        )

    def __bytes__(self) -> bytes:
        (provider, address, pid), access, spans = self._target
        encoded = provider.encode()
        header = _HEADER.pack(_MAGIC, len(encoded), len(address), len(spans), pid, access)
        return b"".join([header, encoded, address, *(_SPAN.pack(*span) for span in spans)])

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Self:
        """Rebuild a window from `bytes(window)`. Any other bytes raise `ValueError`."""
        data = memoryview(data).tobytes()
        if len(data) < _HEADER.size or not data.startswith(_MAGIC):
            raise ValueError("these bytes are not a window: they must come from bytes(endpoint.expose(...))")
        _, provider_bytes, address_bytes, count, pid, access = _HEADER.unpack_from(data)
        address_at = _HEADER.size + provider_bytes
        spans_at = address_at + address_bytes
        if len(data) != (expected := spans_at + count * _SPAN.size):
            raise ValueError(f"this window is damaged: it has {len(data)} bytes, and should have {expected}")
        provider = data[_HEADER.size : address_at].decode("latin-1")
        spans = tuple(map(Span._make, _SPAN.iter_unpack(data[spans_at:])))
        if not (
            provider.isascii()
            and provider.isprintable()
            and 0 < address_bytes <= MAX_ADDRESS_BYTES
            and spans
            and all(span.nbytes and span.address + span.nbytes < ADDRESS_LIMIT for span in spans)
        ):
            raise ValueError("this window is damaged: its provider, address or ranges are impossible")
        return cls(Peer(provider, data[address_at:spans_at], pid), access, spans)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Window) and bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(bytes(self))

    def __repr__(self) -> str:
        peer = self._target.peer
        return f"<btl.Window of {self.nbytes} bytes in process {peer.pid}, over {peer.provider}>"


def target_of(window: Window) -> Target:
    target: Target = vars(window)["_target"]
    return target
