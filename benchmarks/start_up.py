"""A first start beside importing numpy: its time, and the memory that it adds."""

import compileall
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import best_of, row, timed

ROOT = Path(__file__).resolve().parent.parent
ONE_HIT = """
import numpy, mpool
with mpool.Runtime() as runtime:
    array = numpy.ones(1 << 16)
    for _ in range(2):
        runtime.pool().register(array).release()
"""
PRINT_PEAK = "\nprint(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"


def install(folder):
    """Copies the packages as pip leaves them: with bytecode, and without the source of the built libraries."""
    for package in ("btl", "leakcheck", "mpool"):
        shutil.copytree(ROOT / package, Path(folder, package), ignore=shutil.ignore_patterns("_kernels", "c"))
    compileall.compile_dir(folder, quiet=1)


def python(source, folder):
    return subprocess.run([sys.executable, "-c", source], cwd=folder, check=True, capture_output=True).stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        install(folder)
        sources = ONE_HIT, "import numpy"
        sides = (timed(lambda source=source: python(source, folder), 1e6) for source in sources)
        row("First start, one hit, exit: import numpy", *best_of(*sides, repeats=40), "ms", at_most=1.3)
        ours, numpy = (int(python(source + PRINT_PEAK, folder)) / 1024 for source in sources)
        row("Memory that a first start adds to numpy's: 15 MiB", ours - numpy, 15, "MiB", at_most=1)
