"""Memory that belongs to an object, whose end the cache can observe."""

import ctypes
import mmap
import sys
from collections.abc import Callable
from typing import Any

from mpool._freshness.owners import is_known, owner_of
from mpool._native.layout import ARRAY_OWNER
from mpool._native.loader import native
from mpool._tools.scenario.steps.memory import buffer_at, scratch_file


def new_array(nbytes: int) -> Any:
    import numpy

    return numpy.zeros(nbytes, "uint8")


def new_shared_buffer(nbytes: int) -> mmap.mmap:
    """An mmap of a file in memory, which is what a `SharedMemory` has."""
    with scratch_file() as file:
        file.truncate(nbytes)
        return mmap.mmap(file.fileno(), nbytes)


class Owned:
    """A real object, which the scenario frees, makes again and resizes. `address` is 0 while it is freed."""

    exporter: Any = None
    address = 0

    def __init__(self, make: Callable[[int], Any], nbytes: int) -> None:
        self._make, self.room = make, nbytes
        self.allocate()

    def _locate(self) -> None:
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.exporter))

    @property
    def is_kept(self) -> bool:
        """Whether a registration refers to the object, besides this class and the call below."""
        return self.exporter is not None and sys.getrefcount(self.exporter) > 2

    def allocate(self) -> None:
        self.exporter = self._make(self.room)
        self._locate()

    def free(self) -> None:
        """As `del` does. A registration that is held keeps the object until its release."""
        self.exporter, self.address = None, 0

    def resize(self, nbytes: int) -> None:
        if self.is_kept:
            raise ValueError("it is registered, so it cannot be resized. Release its registrations first")
        self.exporter.resize(nbytes, **({} if isinstance(self.exporter, mmap.mmap) else {"refcheck": False}))
        self.room = nbytes
        self._locate()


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
