"""Installed outside the checkout, from the built wheel and from a git URL."""

import re
import shutil
import sys
import sysconfig

import pytest
from manual import blocks

from support import ROOT, TESTS, compile_c, need_program, run

pytestmark = pytest.mark.slow
LEAK = (
    "#include <sys/mman.h>\n#include <mpool.h>\nstatic char page[1];\nint main() { return mlock(page, 1); }"
)


@pytest.fixture(scope="module", params=["from_wheel", "from_git"])
def installed(request, tmp_path_factory):
    """Runs a command of a new environment that has only this package, its dependencies and pytest."""
    folder = tmp_path_factory.mktemp(request.param)

    def check(*command, status=0, **env):
        result = run(command, cwd=folder, timeout=900, env={"PYTHONPATH": "", **env})
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    if request.param == "from_wheel":
        check(sys.executable, "-m", "build", "--outdir", "built", ROOT)
        check("auditwheel", "repair", "--wheel-dir", folder, *folder.glob("built/*.whl"))
        [source] = folder.glob("*-cp{0}{1}-cp{0}{1}-manylinux*.whl".format(*sys.version_info))
    else:
        need_program("git")
        source = f"git+{ROOT.as_uri()}"
    check(sys.executable, "-m", "venv", "env")
    check("env/bin/pip", "install", source, "pytest")
    [site] = folder.glob("env/lib/*/site-packages")
    assert check("env/bin/python", "-c", "import mpool; print(mpool.__file__)").startswith(str(site))
    yield folder, check
    shutil.rmtree(folder)


def save_example(folder, name):
    example = next(block for block in blocks(ROOT / "README.md") if block.name == name)
    if example.lacks("torch"):
        pytest.skip("torch is not installed")
    (folder / name).write_text(example.text)
    return name


def test_the_readmes_resized_tensor(installed):
    folder, check = installed
    output = check(
        "env/bin/python", save_example(folder, "resize.py"), PYTHONPATH=sysconfig.get_path("purelib")
    )
    assert re.findall(r"mpool sends (\d)", output) == ["1", "2", "3"]


def test_the_readmes_leak(installed):
    folder, check = installed
    assert "(leak.py:5)" in check("env/bin/leakcheck", "-q", save_example(folder, "leak.py"), status=23)


def test_only_the_jit_module_needs_numba(installed):
    folder, check = installed
    assert not [
        *folder.glob("env/lib/*/site-packages/numba"),
        *folder.glob("env/lib/*/site-packages/llvmlite"),
    ]
    assert "its `jit` extra" in check("env/bin/python", "-c", "import mpool.jit", status=1)


def test_both_commands_and_the_shipped_scenarios(installed):
    folder, check = installed
    assert "mlock: available" in check("env/bin/mpool", "info", "mlock")
    assert "definitely lost" in check("env/bin/mpool", "replay", "--shipped", "teardown/orphaned-pool.scn")
    (folder / "leaks.py").write_text("import mpool\nmpool.Runtime().alloc(100)\n")
    assert "(leaks.py:2)" in check("env/bin/leakcheck", "leaks.py", status=23)


def test_a_c_program_and_a_first_start_with_no_compiler_and_only_tmpdir_to_write_in(installed):
    folder, check = installed
    if (trial := run([need_program("unshare"), "-rm", "true"])).returncode:
        pytest.skip(f"cannot make a mount namespace: {trial.stderr}")
    includes = check(
        "env/bin/python", "-c", "import btl, mpool; print(btl.get_include(), mpool.get_include())"
    )
    (folder / "app.c").write_text(LEAK)
    compile_c(folder / "app.c", folder / "app", *(f"-I{path}" for path in includes.split()))
    assert {path.name for path in folder.glob("env/lib/*/site-packages/*/*.h")} == {"btl.h", "mpool.h"}
    for name in ("bin", "tmp"):
        (folder / name).mkdir()
    (folder / "bin/addr2line").symlink_to(need_program("addr2line"))
    confined, env = (
        ("unshare", "-rm", TESTS / "read_only.sh", folder / "bin"),
        {"TMPDIR": str(folder / "tmp")},
    )
    assert (
        check(*confined, "env/bin/python", "-c", "import mpool; mpool.Runtime().alloc(1).free()", **env) == ""
    )
    assert "(app.c:4)" in check(*confined, "env/bin/leakcheck", "./app", status=23, **env)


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
