"""Patching the system calls in libc and the dynamic loader, while other threads run that code.

No instruction is written where a thread can be running it. A page is copied, the copy is patched, and one mremap puts
it in the original's place, so each thread sees either all of the old page or all of the new one. The copy is a private
mapping of the same file, so debuggers and profilers still know whose code it is. Patches are never removed.
"""

import contextlib
import ctypes
import mmap
import os
import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from mpool._base.alignment import PAGE, align_down, align_up
from mpool._base.libc import ANONYMOUS, READ_WRITE, checked, libc
from mpool._freshness.machine_code import (
    ANY_NUMBER,
    ARCHITECTURES,
    GVISORS_PATCH,
    PATCHED_BY_GVISOR,
    STUB_BYTES,
    Architecture,
    Site,
)
from mpool._freshness.mappings import Line, read_maps
from mpool._native import layout
from mpool._native.loader import kernels_handle, symbol_address

_READ_EXECUTE = mmap.PROT_READ | mmap.PROT_EXEC
_MOVE_ONTO = 3  # MREMAP_MAYMOVE and MREMAP_FIXED.
_CALLS = layout.SYSTEM_CALLS
_IN_LOADER = frozenset({_CALLS.mmap, _CALLS.munmap, _CALLS.mprotect})
_IN_LIBC = _IN_LOADER | {_CALLS.mremap, _CALLS.madvise, _CALLS.brk, _CALLS.shmat, ANY_NUMBER}
_IN_LIBC |= {_CALLS.mlock, _CALLS.munlock}
_UCX_HOOKS = re.compile(rb"/libucm[-.][^/]*\Z")
_system_call = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_size_t] * 6)(("syscall", libc))


class PatchError(Exception):
    pass


class Code(NamedTuple):
    """A library's executable segment."""

    start: int
    end: int
    offset: int
    path: bytes
    expected: frozenset[int]  # The numbers of the sites that it must have.

    def in_file(self, start: int, end: int) -> bytes:
        """Empty if the file cannot be read."""
        try:
            with open(self.path, "rb") as file:
                return os.pread(file.fileno(), end - start, self.offset + start - self.start)
        except OSError:
            return b""

    def read(self, start: int, end: int) -> bytes:
        """What is there now, but for gVisor's patches. Those only make a call faster, so they may be lost."""

        def undo(patch: re.Match[bytes]) -> bytes:
            original = self.in_file(start + patch.start(), start + patch.end())
            return original if PATCHED_BY_GVISOR.fullmatch(original) else patch[0]

        return GVISORS_PATCH.sub(undo, ctypes.string_at(start, end - start))


# What has been found and done so far. A forked child inherits both, as it does the patches.
_libraries: list[Code] = []
_patched: set[Code] = set()


def libc_address(name: str) -> int:
    """A plain lookup may lead to a preloaded wrapper. Under leakcheck so does this, unless libc has an inner name."""
    own = ctypes.CDLL("libc.so.6", os.RTLD_NOLOAD)
    return ctypes.cast(getattr(own, f"__{name}", own[name]), ctypes.c_void_p).value or 0


def _code_of(lines: list[Line], address: int, expected: frozenset[int]) -> Code:
    """A library's mappings are consecutive, and other patchers may have split its code into several."""
    for path, group in groupby(lines, lambda line: line.path):
        own = list(group)
        code = [line for line in own if line.permissions.startswith(b"r") and b"x" in line.permissions]
        is_whole = code and all(first.end == second.start for first, second in pairwise(code))
        if path and is_whole and own[0].start <= address < own[-1].end:
            return Code(code[0].start, code[-1].end, code[0].offset, path, expected)
    raise PatchError("the code of libc or of the dynamic loader was not found")


def _find_libraries(lines: list[Line]) -> list[Code]:
    if any(b"/vgpreload_" in line.path for line in lines):
        raise PatchError("valgrind would not notice the patches")
    if hasattr(libc, "__sanitizer_get_allocated_size") and hasattr(libc, "__sanitizer_print_stack_trace"):
        raise PatchError("a sanitizer's malloc makes its own system calls")
    # That is the loader's own, even where the program was started through it, and so has no AT_BASE.
    loader = ctypes.cast(libc["__tls_get_addr"], ctypes.c_void_p).value or 0
    return [_code_of(lines, libc_address("munmap"), _IN_LIBC), _code_of(lines, loader, _IN_LOADER)]


def _find_ucx(lines: list[Line]) -> Iterator[Code]:
    """UCX 1.13 diverts libc's brk to a system call of its own, so malloc's heap would shrink unseen."""
    code = [line for line in lines if b"x" in line.permissions and _UCX_HOOKS.search(line.path)]
    for path, address in {line.path: line.start for line in code}.items():
        with contextlib.suppress(OSError):  # It has been unloaded since.
            ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)  # This keeps it loaded.
            yield _code_of(lines, address, frozenset())


def _map_near(code: Code, nbytes: int, reach: int, lines: list[Line]) -> int:
    """New pages that all of this code can jump to."""
    gaps = [(low.end, high.start) for low, high in pairwise(lines) if high.start - low.end >= nbytes]
    places = [low if low >= code.end else high - nbytes for low, high in gaps]
    for place in [*sorted(places, key=lambda place: abs(place - code.start))[:64], 0]:
        address = checked(libc.mmap(place, nbytes, READ_WRITE, ANONYMOUS, -1, 0))
        if max(address + nbytes, code.end) - min(address, code.start) < reach:
            return address
        libc.munmap(address, nbytes)
    raise PatchError("no address near libc is free")


def _write_stubs(machine: Architecture, code: Code, sites: list[Site], lines: list[Line]) -> dict[int, bytes]:
    """Returns the jumps that lead to them, by where each belongs."""
    entry = ctypes.cast(kernels_handle().mpool_hook_entry, ctypes.c_void_p).value or 0
    nbytes = align_up(STUB_BYTES * len(sites), PAGE)
    first, jumps = _map_near(code, nbytes, machine.reach, lines), {}
    for address, site in zip(range(first, first + nbytes, STUB_BYTES), sites, strict=False):
        ctypes.memmove(address, stub := machine.stub(site, address, entry), len(stub))
        jumps[site.address] = machine.jump(site.address, address)
    if libc.mprotect(first, nbytes, _READ_EXECUTE):
        problem = os.strerror(ctypes.get_errno())
        libc.munmap(first, nbytes)
        raise PatchError(f"this system forbids new executable memory ({problem})")
    return jumps


def _map_copy(code: Code, start: int, nbytes: int) -> int:
    try:
        with open(code.path, "rb") as file:
            offset = code.offset + start - code.start
            if offset + nbytes - PAGE < os.fstat(file.fileno()).st_size:
                return checked(libc.mmap(0, nbytes, READ_WRITE, mmap.MAP_PRIVATE, file.fileno(), offset))
    except OSError:  # An upgrade may have replaced the file.
        pass
    return checked(libc.mmap(0, nbytes, READ_WRITE, ANONYMOUS, -1, 0))


def _replace_pages(code: Code, scanned: bytes, jumps: dict[int, bytes], lines: list[Line]) -> None:
    """Replaces the page of each jump, or its two pages."""
    pages = sorted({align_down(at + i, PAGE) for at, jump in jumps.items() for i in (0, len(jump) - 1)})
    for _, run in groupby(enumerate(pages), lambda pair: pair[1] - pair[0] * PAGE):
        own = [page for _, page in run]
        start, nbytes = own[0], len(own) * PAGE
        before = scanned[start - code.start :][:nbytes]
        # Another patcher may have left a page writable, and may rely on that.
        is_writable = any(b"w" in line.permissions for line in lines if line.start <= start < line.end)
        copy = _map_copy(code, start, nbytes)
        try:
            ctypes.memmove(copy, before, nbytes)
            for address, jump in jumps.items():
                if start <= address < start + nbytes:
                    ctypes.memmove(copy + address - start, jump, len(jump))
            checked(libc.mprotect(copy, nbytes, _READ_EXECUTE | mmap.PROT_WRITE * is_writable))
            if code.read(start, start + nbytes) != before:
                raise PatchError("another library is patching libc at this moment")
            # UCX 1.13 replaces libc's mremap with one that drops the last argument.
            if _system_call(_CALLS.mremap, copy, nbytes, nbytes, _MOVE_ONTO, start) != start:
                raise PatchError("this system forbids replacing a page of libc")
        except (OSError, PatchError):
            libc.munmap(copy, nbytes)
            raise


def _connect() -> None:
    kernels = kernels_handle()
    ctypes.c_size_t.in_dll(kernels, "mpool_hook_handler").value = symbol_address("on_system_call")
    numbers = (ctypes.c_bool * (max(layout.HOOKED_CALLS) + 1)).in_dll(kernels, "mpool_hook_numbers")
    for number in layout.HOOKED_CALLS:
        numbers[number] = True


def patch() -> Code:
    """Patches each site that is not patched yet, and returns libc's code. Raises PatchError or OSError.

    A site that another library has patched over is left to it. Only a test can tell whether its calls reach a hook.
    """
    if (machine := ARCHITECTURES.get(os.uname().machine)) is None:
        raise PatchError(f"there are none for {os.uname().machine}")
    lines = read_maps()
    _libraries[:] = _libraries or _find_libraries(lines)
    plans = []
    for code in [*_libraries, *_find_ucx(lines)]:
        sites = list(machine.sites(scanned := code.read(code.start, code.end), code.start))
        is_complete = code in _patched or code.expected <= {site.number for site in sites}
        if not is_complete and scanned.startswith(code.in_file(code.start, code.end)):
            raise PatchError(f"the code of {os.fsdecode(code.path)} is not as expected")
        plans.append((code, scanned, sites))
    _connect()
    for code, scanned, sites in plans:
        if sites:
            jumps = _write_stubs(machine, code, sites, lines)
            _patched.add(code)
            _replace_pages(code, scanned, jumps, lines)
    return _libraries[0]
