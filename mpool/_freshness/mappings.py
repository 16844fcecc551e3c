"""Asking the kernel which mappings a range lies in."""

import errno
import fcntl
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

_PROCMAP_QUERY = 0xC0686611  # From Linux 6.11. Before that, the whole list is read.
_QUERY = struct.Struct("=9Q4I2Q")
_COVERING_OR_NEXT = 0x10
_SHARED = 0x08


class Area(NamedTuple):
    start: int
    end: int
    is_private_anonymous: bool


class Mappings:
    def __init__(self) -> None:
        self._fd = os.open("/proc/self/maps", os.O_RDONLY)
        self._can_query = True

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def areas(self, start: int, end: int) -> Iterator[Area]:
        while self._can_query and start < end:
            query = bytearray(_QUERY.pack(_QUERY.size, _COVERING_OR_NEXT, start, *[0] * 12))
            try:
                fcntl.ioctl(self._fd, _PROCMAP_QUERY, query)
            except OSError as error:
                if error.errno == errno.ENOENT:
                    return
                self._can_query = False
                break
            low, start, flags, _, _, inode, major, minor = _QUERY.unpack(query)[3:11]
            if low < end:
                yield Area(low, start, not (flags & _SHARED or inode or major or minor))
        if start < end:
            yield from self._read_areas(start, end)

    def _read_areas(self, start: int, end: int) -> Iterator[Area]:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                low, high = (int(bound, 16) for bound in line[: line.index(b" ")].split(b"-"))
                if low >= end:
                    return
                if high > start:
                    _, permissions, _, device, inode = line.split(maxsplit=5)[:5]
                    yield Area(low, high, permissions.endswith(b"p") and (device, inode) == (b"00:00", b"0"))

    def private_anonymous_extent(self, start: int, end: int) -> tuple[int, int] | None:
        """The whole mappings that hold a range, if it has no hole and all are private and anonymous."""
        low, high = None, start
        for area in self.areas(start, end):
            if area.start > high or not area.is_private_anonymous:
                return None
            low, high = area.start if low is None else low, area.end
        return None if low is None or high < end else (low, high)
