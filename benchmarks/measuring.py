"""What the benchmarks share: timing two sides in turn, and printing a row."""

import mmap
import os
import re
import subprocess
import time
from pathlib import Path

import numpy

import btl
import mpool

PAGE = os.sysconf("SC_PAGE_SIZE")
MiB = 1 << 20
_NO_RESERVE = 0x4000


def best_of(*sides, repeats=7):
    """The least result of each side. They take turns, so that a slow spell of the machine hits all alike."""
    return [min(column) for column in zip(*([side() for side in sides] for _ in range(repeats)), strict=True)]


def timed(work, count=1):
    """A side that runs `work` once and gives nanoseconds for each of its `count` operations."""

    def side():
        start = time.perf_counter_ns()
        work()
        return (time.perf_counter_ns() - start) / count

    return side


def row(measure, ours, theirs, unit, *, at_most=None, at_least=None):
    ratio = ours / theirs
    target = f"<= {at_most}" if at_most else f">= {at_least}" if at_least else ""
    verdict = "" if not target else "ok" if (at_least or 0) <= ratio <= (at_most or ratio) else "MISSED"
    print(
        f"| {measure:<68} | {ours:>9.4g} | {theirs:>9.4g} | {unit:<6} | {ratio:>6.2f} | {target:<7} | {verdict:<6} |",
        flush=True,
    )


def heading():
    print(f"| {'Measure':<68} | {'mpool':>9} | {'Other':>9} | Unit   | Ratio  | Target  |        |")
    print(f"|{'-' * 70}|{'-' * 10}:|{'-' * 10}:|--------|-------:|---------|--------|", flush=True)


def resident_bytes():
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def every_second_page(count):
    """A mapping, never touched, and the addresses of `count` one-page regions in it."""
    mapping = mmap.mmap(-1, 2 * count * PAGE, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    return mapping, numpy.frombuffer(mapping, "uint8").ctypes.data + 2 * PAGE * numpy.arange(count)


def do_nothing(**traits):
    return btl.from_functions("nothing", lambda request: 1, lambda key: None, **traits)


def build_library(source, folder, *flags):
    """Compiles a C file of this folder, and returns the library's path."""
    library = f"{folder}/{source}.so"
    command = ["cc", "-O2", "-shared", "-fPIC", f"-I{btl.get_include()}", f"-I{mpool.get_include()}"]
    subprocess.run([*command, Path(__file__).with_name(source), "-o", library, *flags], check=True)
    return library
