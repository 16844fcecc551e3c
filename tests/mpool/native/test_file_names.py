"""The compiled code's name follows its sources, and nothing depends on what a source file is called."""

import shutil
import sys

import pytest

from mpool._native.object_code import file_name
from support import ROOT, run


@pytest.fixture
def copy(tmp_path):
    """A copy of the package, which a child that starts in `tmp_path` imports."""
    return shutil.copytree(ROOT / "mpool", tmp_path / "mpool", ignore=shutil.ignore_patterns("__pycache__"))


def test_the_name_changes_with_a_source_deep_among_the_kernels(child, copy):
    def name():
        return child(
            "from mpool._native.object_code import file_name; print(file_name())", cwd=copy.parent
        ).stdout

    first = name()
    with open(copy / "_api/pool.py", "a") as file:
        file.write("# No kernel depends on this file.\n")
    assert name() == first
    with open(copy / "_kernels/core/tree.py", "a") as file:
        file.write("# A change.\n")
    assert name() != first


def test_the_checked_build_has_a_name_of_its_own(monkeypatch):
    def name(value):
        monkeypatch.setenv("MPOOL_DEBUG", value)
        return file_name()

    assert name("") == name("0") != name("1")


def test_a_clean_program_passes_leakcheck_when_the_gate_module_is_renamed(copy):
    """The watcher sees the transport's mlock calls, and must still know that they are mpool's."""
    (copy / "_transport/gate.py").rename(copy / "_transport/turnstile.py")
    for source in copy.rglob("*.py"):
        source.write_text(source.read_text().replace("_transport.gate ", "_transport.turnstile "))
    (copy.parent / "clean.py").write_text(
        "import os, sys, mpool\n"
        "assert 'mpool._transport.turnstile' in sys.modules\n"
        "runtime = mpool.Runtime('mlock')\n"
        "runtime.alloc(100, permanent=True)\n"
        "os._exit(0)  # The block is still locked, and only mpool knows that it is permanent.\n"
    )
    result = run([sys.executable, "-m", "leakcheck", "--native=yes", "clean.py"], cwd=copy.parent)
    assert result.returncode == 0, result.stderr
