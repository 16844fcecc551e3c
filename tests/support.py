"""Helpers for the tests of all three packages."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TESTS = ROOT / "tests"
RELEASED = TESTS / "released"
PAGE = os.sysconf("SC_PAGE_SIZE")
KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
TIME_SCALE = int(os.environ.get("TESTS_TIME_SCALE", "1"))  # An emulated machine needs longer time limits.


def need_program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def run(command, *, timeout=120, env=None, **options):
    """Run a child with a time limit. Our commands, and these helpers, are on its paths."""
    paths = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(TESTS),
    }
    return subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        timeout=timeout * TIME_SCALE,
        env={**os.environ, **paths, **(env or {})},
        **options,
    )


def run_python(source, *arguments, **options):
    return run([sys.executable, "-c", textwrap.dedent(source), *arguments], **options)


def compile_c(source, output, *flags):
    result = run([need_program("cc"), "-g", "-pthread", f"-I{ROOT / 'btl'}", source, "-o", output, *flags])
    assert result.returncode == 0, result.stderr
    return output


def status_bytes(field):
    """The kernel's own count, such as VmLck."""
    return int(re.search(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.M)[1]) * KiB


def cuda_headers():
    prefix = Path(sys.prefix, "cuda")
    for header in prefix.glob("lib/*/site-packages/nvidia/*/include/cuda.h"):
        return f"-I{header.parent}"
    pytest.skip(f"no cuda.h: pip install --no-deps --prefix {prefix} nvidia-cuda-runtime nvidia-cuda-crt")
