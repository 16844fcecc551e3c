"""Which slots of a ring's buffer table are in use. slots.c fills and empties them, so a C thread can too."""

import contextlib
import ctypes
import errno
import functools
import itertools
import os
import zlib
from array import array

from btl._core.descriptor import DESCRIPTOR_MARK
from btl._core.errors import UnavailableError
from btl._transports.uring.ring import RING_SLOTS, Ring

_FOLDER = os.path.dirname(os.path.abspath(__file__))
SOURCE = os.path.join(_FOLDER, "slots.c")
LIBRARY = os.path.join(_FOLDER, "lib", f"btl-uring-{os.uname().machine}.so")
_HANDLES_PER_RING = 1 << 40
_rings = itertools.count()


def _is_out_of_date() -> bool:
    """A wheel has no source. In a checkout, the build leaves a stamp with the checksum of what it compiled."""
    if not os.path.exists(SOURCE):
        return False
    with open(SOURCE, encoding="utf-8") as source, open(f"{LIBRARY}.stamp", "rb") as stamp:
        return stamp.read() != b"%08x" % zlib.crc32(source.read().encode())


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
        if _is_out_of_date():
            raise OSError(f"the source of {LIBRARY} has changed since it was built")
    except OSError as error:
        remedy = "Run `make build` in its checkout" if os.path.exists(SOURCE) else "Install the package again"
        raise UnavailableError(
            f"uring is unavailable: {error}. {remedy}, or use the mlock transport.", status=errno.ELIBACC
        ) from None
    library.btl_uring_fill.argtypes = [ctypes.c_size_t] * 4
    library.btl_uring_empty.argtypes = [ctypes.c_size_t] * 3
    return library


def _address_of(words: "array[int]") -> int:
    return words.buffer_info()[0]


class SlotTable:
    """A slot in use has a handle that no other registration of the process has had. An empty one has 0."""

    def __init__(self, ring: Ring) -> None:
        library, first_handle = _library(), next(_rings) % (1 << 22) * _HANDLES_PER_RING
        self._fill, self._empty = library.btl_uring_fill, library.btl_uring_empty
        self._descriptor, self._handles = ring.descriptor.word, array("q", [0]) * RING_SLOTS
        fields = _address_of(self._descriptor), DESCRIPTOR_MARK, _address_of(self._handles), RING_SLOTS
        self._table = array("Q", [*fields, first_handle, 0])  # A `struct table`.
        calls = (
            ctypes.cast(each, ctypes.c_void_p) for each in (library.btl_uring_reg, library.btl_uring_dereg)
        )
        self.functions = array("Q", [*(each.value or 0 for each in calls), _address_of(self._table)])

    def holds(self, slot: object, handle: object) -> bool:
        return isinstance(slot, int) and 0 <= slot < RING_SLOTS and 0 < self._handles[slot] == handle

    def forget(self, slot: int) -> None:
        self._handles[slot] = 0

    def fill(self, address: int, nbytes: int, key: "array[int]") -> int:
        """Returns 0 or an errno. It writes a key's three words, so Ctrl-C cannot lose them. A failure has no handle."""
        return -int(self._fill(_address_of(self._table), address, nbytes, _address_of(key)))

    def empty(self, slot: int, handle: int) -> int:
        return -int(self._empty(_address_of(self._table), slot, handle))


# Now, because a process that has changed its user by the time that it opens a ring may be unable to read the library.
with contextlib.suppress(UnavailableError):
    _library()
