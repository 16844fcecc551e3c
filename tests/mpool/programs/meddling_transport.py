"""A transport that frees memory, collects garbage and releases registrations inside its own calls."""

import gc

import numpy

import btl
import mpool

arrays, held, depth = [], [], 0


def meddle(_):
    global depth
    depth += 1
    assert depth == 1, "one call at a time"
    if arrays:
        arrays.pop()  # Watched memory is unmapped while the cache is in the middle of a miss.
    if held:
        held.pop().release()
    runtime.alloc(64).free() if warm else None
    gc.collect(0)
    depth -= 1


warm = False
with mpool.Runtime([btl.from_functions("t", meddle, meddle)], max_idle_bytes=None) as runtime:
    pool = runtime.pool()
    runtime.alloc(64).free()
    warm, ready = True, [numpy.empty(64 << 20, "uint8") for _ in range(8)]
    for array in ready:
        pool.register(array).release()
    registrations = [pool.register(bytearray(9000), cache="off") for _ in range(8)]
    arrays, held = ready, registrations
    del array, ready, registrations
    pool.register(bytearray(1 << 20), cache="off").release()
    pool.progress()
    assert not held and pool.stats().regions == 1
    warm = False
assert runtime.finalize().ok, runtime.finalize()
