"""Finding the system calls to hook in glibc's machine code, and writing the stubs that they are to jump to.

A patch replaces exactly one instruction, so a thread that was stopped between any two can go on. Its stub does what
was replaced, and calls `mpool_hook_entry`, in `_kernels/cache/hooks.S`. A call that is not hooked goes back to libc's
own instruction, so a thread that sleeps in `syscall(SYS_futex, ...)` has its usual stack.
"""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from mpool._native.layout import HOOKED_CALLS

ANY_NUMBER = -1  # That of the site in `syscall()`.
STUB_BYTES = 96
# On x86, at a system call's first use, gVisor replaces `mov $number, %eax; syscall` with a jump through its own table.
PATCHED_BY_GVISOR = re.compile(rb"\xb8....\x0f\x05", re.DOTALL)
GVISORS_PATCH = re.compile(rb"\xff\x24\x25..\x06\0", re.DOTALL)


class Site(NamedTuple):
    number: int
    address: int  # Of the instruction to replace.
    lead: bytes  # The instructions from there up to the system call. None of them depends on its own address.


class Architecture(Protocol):
    reach: int  # How far a patch can jump.

    def sites(self, code: bytes, base: int) -> Iterator[Site]: ...

    def jump(self, source: int, target: int) -> bytes: ...

    def stub(self, site: Site, address: int, entry: int) -> bytes: ...


def _places_of(instruction: bytes, code: bytes) -> Iterator[int]:
    return (match.start() for match in re.finditer(re.escape(instruction), code))


class X86:
    reach = 1 << 31
    _SYSCALL = b"\x0f\x05"
    _LEAD = re.compile(
        rb"""
        (?<!\x41) (?<!\xc7[\x40-\x7f]) (?<!\xc7\x44.)  # Not the tail of a mov to r8d, r9d or memory.
        [\xb8\xb9] (?P<number>..) \0\0                 # mov $number, %eax or %ecx
        (?: [\x40-\x4f]? (?: [\x31\x63\x89] [\xc0-\xff] | \x83 [\xc8-\xcf] . ) ){0,6}  # xor, movslq, mov and or
        \Z
        | \x4c\x8b\x4c\x24\x08 \Z                      # mov 8(%rsp), %r9, in syscall()
        """,
        re.VERBOSE | re.DOTALL,
    )

    def sites(self, code: bytes, base: int) -> Iterator[Site]:
        for place in _places_of(self._SYSCALL, code):
            if match := self._LEAD.search(code, max(place - 29, 0), place):
                number = int.from_bytes(match["number"], "little") if match["number"] else ANY_NUMBER
                sets_eax = match[0][0] != 0xB9 or b"\x89\xc8" in match[0]
                if sets_eax and number in (*HOOKED_CALLS, ANY_NUMBER):
                    yield Site(number, base + match.start(), match[0])

    def jump(self, source: int, target: int) -> bytes:
        return b"\xe9" + struct.pack("<i", target - source - 5)

    def stub(self, site: Site, address: int, entry: int) -> bytes:
        system_call = site.address + len(site.lead)
        code = site.lead
        code += b"\x48\x8d\x64\x24\x80"  # lea -128(%rsp), %rsp, which steps over the red zone
        code += b"\x49\xbb" + struct.pack("<Q", entry)  # movabs $entry, %r11
        code += b"\x41\xff\xd3"  # call *%r11
        code += b"\x48\x8d\xa4\x24\x80\0\0\0"  # lea 128(%rsp), %rsp
        code += b"\x0f\x84" + struct.pack("<i", system_call - (address + len(code) + 6))  # jz
        return code + self.jump(address + len(code), system_call + len(self._SYSCALL))


def _words(*instructions: int) -> bytes:
    return struct.pack(f"<{len(instructions)}I", *instructions)


class Arm:
    """A wrapper's `svc` itself is replaced, since other instructions may lie between it and its number."""

    reach = 1 << 27
    _SVC = _words(0xD4000001)
    _LAST_OF_SYSCALL = _words(0xAA0703E6)  # mov x6, x7

    def sites(self, code: bytes, base: int) -> Iterator[Site]:
        for place in _places_of(self._SVC, code):
            before = code[max(place - 48, 0) : place].rpartition(self._SVC)[2]
            if place % 4 or len(before) % 4:
                continue
            words = (word for (word,) in struct.iter_unpack("<I", before))
            # Of each `mov x8, #number`.
            numbers = [word >> 5 & 0xFFFF for word in words if word & 0x7FE0001F == 0x52800008]
            if before.endswith(self._LAST_OF_SYSCALL):
                yield Site(ANY_NUMBER, base + place - 4, self._LAST_OF_SYSCALL)
            elif numbers and numbers[-1] in HOOKED_CALLS:
                yield Site(numbers[-1], base + place, b"")

    def jump(self, source: int, target: int) -> bytes:
        return _words(0x14000000 | (target - source) >> 2 & 0x3FFFFFF)

    def stub(self, site: Site, address: int, entry: int) -> bytes:
        system_call, restore = site.address + len(site.lead), _words(0xA8C17BF0)  # ldp x16, x30, [sp], 16
        code = site.lead + _words(0xA9BF7BF0)  # stp x16, x30, [sp, -16]!
        for part in range(4):
            code += _words(0xF2800010 | part << 21 | (entry >> 16 * part & 0xFFFF) << 5)  # movk x16
        code += _words(0xD63F0200, 0xB4000070)  # blr x16; cbz x16, past the next two
        code += restore + self.jump(address + len(code) + 4, system_call + 4) + restore
        if site.lead:
            return code + self.jump(address + len(code), system_call)
        return code + self._SVC + self.jump(address + len(code) + 4, system_call + 4)


ARCHITECTURES: dict[str, Architecture] = {"x86_64": X86(), "aarch64": Arm()}
