"""Asking Linux which mappings a range lies in."""

import errno
import fcntl
import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import NamedTuple, Self

_PROCMAP_QUERY = 0xC0686611  # From Linux 6.11. Before that, the whole list is read.
_QUERY = struct.Struct("=9Q4I2Q")
_COVERING_OR_NEXT = 0x10
_SHARED = 0x08


class Area(NamedTuple):
    start: int
    end: int
    is_shared: bool
    file: tuple[int, int, int]  # The major and minor numbers of its device, and its inode.

    @property
    def is_private_anonymous(self) -> bool:
        return not (self.is_shared or any(self.file))


class Line(NamedTuple):
    """Of /proc/self/maps."""

    start: int
    end: int
    permissions: bytes
    offset: int
    file: tuple[int, int, int]
    path: bytes


def _parse(text: bytes) -> Line:
    bounds, permissions, offset, device, inode, *path = text.rstrip(b"\n").split(maxsplit=5)
    (low, high), (major, minor) = bounds.split(b"-"), device.split(b":")
    file = int(major, 16), int(minor, 16), int(inode)
    return Line(int(low, 16), int(high, 16), permissions, int(offset, 16), file, b"".join(path))


def read_maps() -> list[Line]:
    with open("/proc/self/maps", "rb") as maps:
        return list(map(_parse, maps))


class Mappings:
    """A context manager, for one look. A descriptor that stayed open could be closed and reused by the program."""

    can_query = True

    def __init__(self) -> None:
        self._file = open("/proc/self/maps", "rb", buffering=1 << 12)  # noqa: SIM115 (closed by __exit__)
        self._listed: list[Area] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def areas(self, start: int, end: int) -> Iterator[Area]:
        while self.can_query and start < end:
            query = bytearray(_QUERY.pack(_QUERY.size, _COVERING_OR_NEXT, start, *[0] * 12))
            try:
                fcntl.ioctl(self._file, _PROCMAP_QUERY, query)
            except OSError as error:
                if error.errno == errno.ENOENT:
                    return
                Mappings.can_query = False
                break
            low, start, flags, _, _, inode, major, minor = _QUERY.unpack(query)[3:11]
            if low < end:
                yield Area(low, start, bool(flags & _SHARED), (major, minor, inode))
        if start < end:
            yield from self._read_areas(start, end)

    def _read_areas(self, start: int, end: int) -> Iterator[Area]:
        if self._listed is None:
            lines = map(_parse, self._file)
            self._listed = [Area(line.start, line.end, b"s" in line.permissions, line.file) for line in lines]
        first = bisect_right(self._listed, start, key=lambda area: area.end)
        yield from takewhile(lambda area: area.start < end, islice(self._listed, first, None))

    def private_anonymous_extent(self, start: int, end: int) -> tuple[int, int] | None:
        """The whole mappings that hold a range, if it has no hole and all are private and anonymous."""
        low, high = None, start
        for area in self.areas(start, end):
            if area.start > high or not area.is_private_anonymous:
                return None
            low, high = area.start if low is None else low, area.end
        return None if low is None or high < end else (low, high)


def file_name_of(area: Area) -> bytes:
    """As Linux words it, with " (deleted)" after the name of a file that has been unlinked."""
    try:
        return os.readlink(b"/proc/self/map_files/%x-%x" % area[:2])
    except OSError:  # The mapping has been split or merged since, or this is gVisor.
        return next((line.path for line in read_maps() if line.file == area.file), b"")
