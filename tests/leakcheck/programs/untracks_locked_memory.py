"""Takes memory out of the ledger while it is still locked."""

import ctypes
import mmap

import leakcheck

memory = mmap.mmap(-1, 65536)
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
leakcheck.track(address, 65536, "locked")
assert ctypes.CDLL(None).mlock(ctypes.c_void_p(address), 65536) == 0
assert not leakcheck.snapshot().notes
leakcheck.untrack(address)
assert "65,536 bytes" in leakcheck.snapshot().notes[0]
