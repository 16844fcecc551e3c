"""The hooks under other versions of glibc than this machine's, each started through its own dynamic loader."""

import shutil
import sys

import pytest

from support import ROOT, TESTS, run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("uring")]

# conda-forge builds its Python for an old glibc. .ci/run installs it.
PYTHON = ROOT / ".venv/3.15/bin/python"


def installed(folder, packages):
    if not (path := ROOT / ".venv" / folder).exists():
        pytest.skip(f"micromamba create -p {path} -c conda-forge {packages}")
    return path


def found(folder, pattern):
    return next(folder.glob(pattern))


def assert_every_way_is_seen(glibc, **options):
    loader = found(glibc, "*/sysroot/lib64/ld-linux-*")
    libraries = f"{loader.parent}:{glibc / 'lib'}:{PYTHON.resolve().parent.parent / 'lib'}"
    command = [loader, "--library-path", libraries, PYTHON, TESTS / "mpool/programs/under_hooks.py"]
    result = run([*command, "every_way", "mprotect", "in_children"], **options)
    assert result.stdout.split() == ["hits", "refused", "refused", "True", "True", "hits"], result.stderr


def test_the_oldest(tmp_path):
    glibc = installed("old-glibc", "gcc_impl_linux-64 sysroot_linux-64=2.28")
    compiler, helper = found(glibc, "bin/*-linux-gnu-gcc"), tmp_path / "hooked.so"
    for folder in ("btl", "leakcheck", "mpool", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    env = {"CC": str(compiler), "PYTHONPATH": f"{tmp_path}:{TESTS}", "HOOKED_LIBRARY": str(helper)}
    for command in (
        [sys.executable, "tools/build_libraries.py"],
        [compiler, "-shared", "-fPIC", "-pthread", TESTS / "mpool/freshness/hooked.c", "-o", helper],
    ):
        result = run(command, cwd=tmp_path, env=env, timeout=900)
        assert result.returncode == 0, result.stderr
    assert_every_way_is_seen(glibc, env=env)


def test_the_newest(hooked):
    assert_every_way_is_seen(
        installed("new-glibc", "sysroot_linux-64=2.39"), env={"PYTHONPATH": f"{ROOT}:{TESTS}"}
    )
