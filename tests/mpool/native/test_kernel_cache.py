"""The cache of compiled code. Most tests replace the compiler with one that hands out the real code, and counts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mpool._native import object_code as store
from support import run

pytestmark = pytest.mark.extended

START = """
import sys, time, mpool
from mpool._native import object_code as store
def compile_quickly():
    print("compiled", flush=True)
    time.sleep(float(sys.argv[2]))
    return open(sys.argv[1], "rb").read()
store.compile_kernels = compile_quickly
with mpool.Runtime([]) as runtime:
    runtime.alloc(1).free()
"""


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code").write_bytes(store.object_code())
    return tmp_path / "code"


@pytest.fixture
def compiles(child, code, tmp_path):
    def compiles(folder=tmp_path / "cache", temporary=tmp_path):
        environment = {"MPOOL_CACHE_DIR": str(folder), "TMPDIR": str(temporary)}
        return child(START, code, 0, env=environment).stdout.count("compiled")

    return compiles


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:999] + b"x" * 9 + data[1008:]]
)
def test_a_damaged_file_is_replaced(compiles, tmp_path, damage):
    assert compiles() == 1
    path = tmp_path / "cache" / store.file_name()
    path.write_bytes(damage(path.read_bytes()))
    assert [compiles(), compiles()] == [1, 0]


def test_a_file_that_others_can_write_is_not_run(compiles, tmp_path):
    compiles()
    (tmp_path / "cache" / store.file_name()).chmod(0o666)
    assert compiles() == 1


def test_without_a_writable_home_or_temporary_folder(compiles):
    assert [compiles("/proc/none"), compiles("/proc/none"), compiles("/proc/none", "/proc/none")] == [1, 0, 1]


def test_of_sixteen_ranks_one_compiles(code, tmp_path):
    environment = {**os.environ, "MPOOL_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}
    command = ["timeout", "120", sys.executable, "-c", START, code, "1"]
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(16)]
    assert b"".join(rank.communicate()[0] for rank in ranks) == b"compiled\n"
    assert {rank.returncode for rank in ranks} == {0}


@pytest.mark.slow
def test_a_real_first_start_gives_a_notice_and_code_for_any_cpu(tmp_path):
    environment = {"MPOOL_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path), "NUMBA_DISABLE_JIT": "1"}
    program = [sys.executable, "-c", "import mpool; mpool.Runtime([]).alloc(1).free()"]
    assert [run(program, env=environment, timeout=300).stderr.count("compiling") for _ in range(2)] == [1, 0]
    (tmp_path / "kernels.o").write_bytes(Path(tmp_path, store.file_name()).read_bytes()[:-32])
    instructions = run(["objdump", "-d", tmp_path / "kernels.o"]).stdout
    assert "mpool_c_acquire" in instructions
    assert not any(
        newer in instructions for newer in ("%ymm", "\tvmov", "lzcnt", "popcnt", "\tshlx", "\tandn ")
    )


@pytest.mark.parametrize("free_pages", [1, 2, 3, 4, 16])
def test_the_kernels_load_where_free_addresses_lie_far_apart(program, free_pages):
    """A large array may come between their code and their data."""
    program("distant_addresses", free_pages)
