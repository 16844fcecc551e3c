"""Runs the threads of churn.c beside a test."""

import contextlib
import ctypes
import functools
import tempfile
from pathlib import Path

from support import TESTS, compile_c


@functools.cache
def _library():
    with tempfile.TemporaryDirectory() as folder:
        library = ctypes.CDLL(compile_c(TESTS / "churn.c", Path(folder) / "churn.so", "-shared", "-fPIC"))
    library.stop_churn.restype = ctypes.c_long
    return library


@contextlib.contextmanager
def malloc_churn():
    library = _library()
    library.start_churn()
    try:
        yield
    finally:
        rounds = library.stop_churn()
    assert rounds, "the native threads never ran"
