"""Installed outside the checkout, from the built wheel and from a git URL."""

import shutil
import sys
import sysconfig

import pytest

from support import ROOT, compile_c, need_program, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Runs a command of a new environment that has only this package of its own, and borrows the dependencies."""
    folder = tmp_path_factory.mktemp(request.param)

    def check(*command, status=0):
        result = run(command, cwd=folder, timeout=600, env={"PYTHONPATH": ""})
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    if request.param == "wheel":
        check(sys.executable, "-m", "build", "--outdir", folder, ROOT)
        [source] = folder.glob("*-py3-none-any.whl")
    else:
        need_program("git")
        source = f"git+{ROOT.as_uri()}"
    check(sys.executable, "-m", "venv", "env")
    check("env/bin/pip", "install", "--no-deps", source)
    [site] = folder.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert check("env/bin/python", "-c", "import mpool; print(mpool.__file__)").startswith(str(site))
    yield folder, check
    shutil.rmtree(folder)


def test_both_commands_and_the_shipped_scenarios(installed):
    folder, check = installed
    assert "mlock: available" in check("env/bin/mpool", "info", "mlock")
    assert "definitely lost" in check("env/bin/mpool", "replay", "--shipped", "teardown/orphaned-pool.scn")
    (folder / "leaks.py").write_text("import mpool\nmpool.Runtime().alloc(100)\n")
    assert "(leaks.py:2)" in check("env/bin/leakcheck", "leaks.py", status=23)


def test_the_headers_and_the_watchers_source(installed):
    folder, check = installed
    includes = check(
        "env/bin/python", "-c", "import btl, mpool; print(btl.get_include(), mpool.get_include())"
    )
    source = "#include <sys/mman.h>\n#include <mpool.h>\nstatic char page[1];\nint main() { return mlock(page, 1); }"
    (folder / "app.c").write_text(source)
    compile_c(folder / "app.c", folder / "app", *(f"-I{path}" for path in includes.split()))
    assert "(app.c:4)" in check("env/bin/leakcheck", "./app", status=23)
    assert {path.name for path in folder.glob("env/lib/*/site-packages/*/*.h")} == {"btl.h", "mpool.h"}


def test_the_pytest_plugins(installed):
    folder, check = installed
    (folder / "test_it.py").write_text(
        "import mpool\nruntime = mpool.Runtime()\ndef test_leak(): runtime.alloc(1)\n"
    )
    (folder / "clean.scn").write_text("alloc a 1k\nfree a\nexpect clean\n")
    command = [
        "env/bin/python",
        "-m",
        "pytest",
        "--leakcheck",
        "--mpool-scenarios",
        "test_it.py",
        "clean.scn",
    ]
    assert "1 failed, 1 passed" in check(*command, status=1)
