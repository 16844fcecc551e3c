"""The typed view of the compiled functions is true, and mypy holds callers to it."""

import json
import re
import sys

from support import ROOT, run

CALLS = """\
from mpool._native.functions import CacheAddress, HeapAddress
from mpool._native.loader import native
native.open_cache(CacheAddress(1))
native.open_cache(HeapAddress(1))
native.open_cache(1)
native.open_cache()
native.open_the_cache(CacheAddress(1))
"""


def test_the_declarations_match_the_kernels(program):
    declared, written = json.loads(program("compare_declarations").stdout)
    assert declared == written and len(written) > 40


def test_mypy_rejects_a_wrong_call(tmp_path):
    (tmp_path / "calls.py").write_text(CALLS)
    options = ["--follow-imports=silent", f"--cache-dir={ROOT / '.mypy_cache/calls'}"]
    result = run(
        [sys.executable, "-m", "mypy", *options, "calls.py"], cwd=tmp_path, env={"MYPYPATH": str(ROOT)}
    )
    errors = re.findall(r"^calls.py:(\d+): error: .*\[(.*)\]$", result.stdout, re.M)
    assert errors == [("4", "arg-type"), ("5", "arg-type"), ("6", "call-arg"), ("7", "attr-defined")], result
