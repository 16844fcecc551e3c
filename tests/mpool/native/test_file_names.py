"""Nothing depends on what a source file is called."""

import shutil
import sys

import pytest

from support import ROOT, run


@pytest.fixture
def copy(tmp_path):
    """A copy of the package, which a child that starts in `tmp_path` imports."""
    return shutil.copytree(ROOT / "mpool", tmp_path / "mpool", ignore=shutil.ignore_patterns("__pycache__"))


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
