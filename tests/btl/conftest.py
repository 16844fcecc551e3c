import ctypes
import mmap

import pytest

import btl
from support import PAGE, TESTS, compile_c

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_size_t
_libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_size_t] * 2
_libc.mprotect.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int]
MAP_FIXED = 0x10


class Pages:
    """Private memory, addressed by page number."""

    COUNT = 64

    def __init__(self):
        self.address = self._map(0, self.COUNT, 0)

    def _map(self, address, count, flags):
        flags |= mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        return _libc.mmap(address, count * PAGE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)

    def at(self, page):
        return self.address + page * PAGE

    def request(self, page=0, count=1):
        return btl.Request(self.at(page), count * PAGE, btl.Access.LOCAL_WRITE)

    def unmap(self, page, count=1):
        assert _libc.munmap(self.at(page), count * PAGE) == 0

    def remap(self, page, count=1):
        assert self._map(self.at(page), count, MAP_FIXED) == self.at(page)

    def protect(self, page, protection):
        assert _libc.mprotect(self.at(page), PAGE, protection) == 0

    def write(self, data):
        ctypes.memmove(self.address, data, len(data))

    def read(self, nbytes):
        return ctypes.string_at(self.address, nbytes)


@pytest.fixture
def pages():
    # Never unmapped: by the end of a test, someone else may have mapped into a hole that it made.
    return Pages()


@pytest.fixture(scope="session")
def openib_library(tmp_path_factory):
    output = tmp_path_factory.mktemp("btl") / "openib.so"
    return compile_c(TESTS / "btl/native/openib.c", output, "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror")
