"""What users stored or built with the first release. The report and the suppressions are read in tests/leakcheck."""

import ctypes
import os
import shutil

import pytest

import mpool
from memory import FAKE, simulated
from support import PAGE, RELEASED, TESTS, need_program, run


def built_with_the_released_headers(source, folder):
    shutil.copy(source, folder)
    command = [
        need_program("cc"),
        "-shared",
        "-fPIC",
        "-pthread",
        f"-I{RELEASED}",
        source.name,
        "-o",
        "built.so",
    ]
    result = run(command, cwd=folder)
    assert result.returncode == 0, result.stderr
    return folder / "built.so"


def test_its_scenarios_and_recordings_replay(tmp_path):
    result = run(["mpool", "replay", RELEASED], cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = result.stdout.splitlines()[-1]
    if "skipped" in summary and not os.environ.get("CI"):
        pytest.skip(summary)
    assert summary == f"{len(list(RELEASED.rglob('*.scn')))} passed"


def test_a_transport_built_against_its_header_conforms(tmp_path):
    result = run(
        ["mpool", "conform", built_with_the_released_headers(TESTS / "btl/native/openib.c", tmp_path)]
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_caller_built_against_its_header_hits(tmp_path):
    caller = ctypes.CDLL(built_with_the_released_headers(TESTS / "mpool/api/c_caller.c", tmp_path))
    with mpool.Runtime([simulated()], cache="manual") as runtime:
        pool = runtime.pool()
        pool.register_range(FAKE, PAGE).release()
        assert caller.hammer_on_threads(*map(ctypes.c_long, (pool.c_api, FAKE, 100))) == 0
        assert pool.stats().hits == 300
