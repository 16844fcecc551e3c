"""Memory that belongs to an object, whose end the cache can observe."""

import ctypes
import mmap
import os
import sys
from abc import ABC, abstractmethod
from typing import Any

from mpool._base.libc import memory_file
from mpool._freshness.owners import is_known, owner_of
from mpool._native.layout import ARRAY_OWNER
from mpool._native.loader import native
from mpool._tools.scenario.steps.memory import buffer_at


class Owned(ABC):
    """A real object, which the scenario frees, makes again and resizes. `address` is 0 while it is freed."""

    exporter: Any = None
    address = 0

    def __init__(self, nbytes: int) -> None:
        self.room = nbytes
        self.allocate()

    @abstractmethod
    def _make(self) -> Any: ...

    @abstractmethod
    def _resize(self, nbytes: int) -> None: ...

    def _locate(self) -> None:
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.exporter))

    @property
    def is_kept(self) -> bool:
        """Whether a registration refers to the object, besides this class and the call below."""
        return self.exporter is not None and sys.getrefcount(self.exporter) > 2

    def allocate(self) -> None:
        self.exporter = self._make()
        self._locate()

    def free(self) -> None:
        """As `del` does. A registration that is held keeps the object until its release."""
        self.exporter, self.address = None, 0

    def resize(self, nbytes: int) -> None:
        if self.is_kept:
            raise ValueError("it is registered, so it cannot be resized. Release its registrations first")
        self._resize(nbytes)
        self.room = nbytes
        self._locate()


class Array(Owned):
    def _make(self) -> Any:
        import numpy

        return numpy.zeros(self.room, "uint8")

    def _resize(self, nbytes: int) -> None:
        self.exporter.resize(nbytes, refcheck=False)


class SharedBuffer(Owned):
    """An mmap of a file in memory, which is what a `SharedMemory` has."""

    def _make(self) -> Any:
        file = memory_file("scenario")
        try:
            os.ftruncate(file, self.room)
            return mmap.mmap(file, self.room)
        finally:
            os.close(file)

    def _resize(self, nbytes: int) -> None:
        self.exporter.resize(nbytes)


class PlacedObject:
    """Stands for an object that lies at a chosen place in a mapping, as the objects of a recorded program did.

    No real allocator can be made to repeat a program's addresses. So this is a plain buffer, whose `Owner` is given
    the recorded object's kind of memory and, for an array, the form whose end is seen before its memory goes.
    """

    def __init__(self, mapping: object, address: int, nbytes: int, memory: str, *, is_array: bool) -> None:
        self.exporter = buffer_at(address, nbytes)
        vars(self.exporter)["mapping"] = mapping
        self._owner = owner_of(self.exporter, address, nbytes, "host")
        assert is_known(self._owner)
        self._owner._memory = memory
        if is_array:
            self._owner._form = ARRAY_OWNER

    def destroy(self) -> None:
        native.end_owner(self._owner)


def keeper_of(source: object) -> object:
    """What a registration of a variable's bytes keeps alive. For memory with an owner, that is the owner."""
    return source.exporter if isinstance(source, Owned | PlacedObject) else source
