"""The check of the watcher's layers, which `make lint` runs on the real source."""

import sys

import pytest

from support import ROOT, need_program, run

HIDDEN = '__attribute__((visibility("hidden")))'


@pytest.mark.parametrize(
    ("path", "text", "complaint"),
    [
        ("calls/user.c", '#include "ledger/ledger.h"\nint use(void) { return store(); }', ""),
        ("base/user.c", '#include "ledger/ledger.h"', "uses ledger/ledger.h, but ledger is not below base"),
        ("base/user.c", f"{HIDDEN} int store(void);\nint use(void) {{ return store(); }}", "uses store, but"),
        ("base/user.c", "int use(void) { return store(); }", "does not compile"),
        ("other/user.c", "", "is in none of the layers"),
    ],
)
def test_a_file_may_use_only_the_layers_below_it(project, path, text, complaint):
    need_program("cc")
    project.write("ledger/ledger.h", f"{HIDDEN} int store(void);\n")
    project.write("ledger/ledger.c", '#include "ledger/ledger.h"\nint store(void) { return 0; }\n')
    project.write(path, f"{text}\n")
    result = run([sys.executable, ROOT / "tools/check_layers.py", project.path])
    assert (result.returncode, complaint in result.stderr) == (bool(complaint), True), result.stderr
