"""The KV store in examples/."""

import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.extended


def test_it_runs_in_a_container_and_is_clean_under_leakcheck(program):
    pytest.importorskip("torch")
    gate = [sys.executable, "-m", "leakcheck", "--error-exitcode=9", "--fail-on-warnings=yes"]
    result = program("in_a_container", *gate, sys.executable, ROOT / "examples/kv_store.py", timeout=300)
    assert result.stdout.splitlines() == [
        "64 pages kept, 136 evicted; the shared prefix is kept: True",
        "64 pages read right by another process",
        'mpool_registered_bytes{pool="mlock:0"} 4.194304e+06',
        'mpool_blocks{pool="mlock:0"} 64.0',
    ]
    assert "ERROR SUMMARY: 0 errors" in result.stderr
