"""The typed view of the compiled functions is true, and mypy holds callers to it."""

import re
import runpy
import sys

import mpool
from mpool._native.functions import CompiledFunctions
from mpool._native.loader import native
from support import ROOT, run

CALLS = """\
from mpool._native.functions import CacheAddress, HeapAddress
from mpool._native.loader import native
native.open_cache(CacheAddress(1))
native.open_cache(HeapAddress(1))
native.open_cache(1)
native.open_cache()
native.open_the_cache(CacheAddress(1))
native.list_holders(1, 0, 1, "no list")
native.end_owner(object())
"""


def test_the_declarations_are_current():
    written = runpy.run_path(ROOT / "tools/declare_builtins.py")["declarations"](ROOT / "mpool")
    assert (ROOT / "mpool/_native/functions.py").read_text() == written, "run `make build`"


def test_the_declarations_name_every_builtin_of_the_library():
    mpool.Runtime([]).finalize()
    declared = {name for name in vars(CompiledFunctions) if not name.startswith("_")}
    assert declared == {name for name, value in vars(native).items() if callable(value)}


def test_mypy_rejects_a_wrong_call(tmp_path):
    (tmp_path / "calls.py").write_text(CALLS)
    options = ["--follow-imports=silent", f"--cache-dir={ROOT / '.mypy_cache/calls'}"]
    result = run(
        [sys.executable, "-m", "mypy", *options, "calls.py"], cwd=tmp_path, env={"MYPYPATH": str(ROOT)}
    )
    errors = re.findall(r"^calls.py:(\d+): error: .*\[(.*)\]$", result.stdout, re.M)
    kinds = ["arg-type", "arg-type", "call-arg", "attr-defined", "arg-type", "arg-type"]
    assert errors == [(str(line), kind) for line, kind in enumerate(kinds, 4)], result
