"""The built libraries: when they count as out of date, building them, and loading them from awkward places."""

import functools
import re
import shutil
import sys
from pathlib import Path

import pytest

from btl._transports.uring.slots import LIBRARY
from leakcheck._watcher.build import WATCHER
from mpool._native.target import kernels_library
from support import PAGE, ROOT, TESTS, compile_c, need_program, run

KERNELS = Path(kernels_library(PAGE, is_checked=False).path)
START = ("-c", "import mpool; mpool.Runtime([]).alloc(1).free()")
NATIVE = TESTS / "leakcheck/native"
FINGERPRINTS = TESTS / "mpool/programs/kernel_fingerprints.py"
OLD_GLIBC = ROOT / ".venv/old-glibc"


class Checkout:
    """A copy of the packages and their built libraries, which a child that starts there imports."""

    def __init__(self, path):
        self.path = path
        for folder in ("btl", "leakcheck", "mpool", "tools"):
            shutil.copytree(ROOT / folder, path / folder)
        self.kernels, self.watcher = (path / Path(each).relative_to(ROOT) for each in (KERNELS, WATCHER.path))

    def edit(self, name, old, new):
        text = (self.path / name).read_text()
        assert old in text
        (self.path / name).write_text(text.replace(old, new, 1))

    def python(self, *arguments, under=(), **env):
        return run(
            [*under, sys.executable, *arguments], cwd=self.path, env={"MPOOL_DEBUG": "", **env}, timeout=300
        )

    def build(self, **env):
        """Returns the names of the libraries that were compiled."""
        result = self.python("tools/build_libraries.py", **env)
        assert result.returncode == 0, result.stderr
        return re.findall(r"^Compiling (.*)", result.stderr, re.M)

    def start_error(self, **env):
        result = self.python(*START, **env)
        assert result.returncode == bool(result.stderr), result.stderr
        return result.stderr and result.stderr.splitlines()[-1].partition("MpoolError: ")[2]

    def leakcheck(self, *command, **options):
        return self.python("-m", "leakcheck", "-q", *command, **options)


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "checkout")


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    return compile_c(NATIVE / "mlock.c", tmp_path_factory.mktemp("leaky") / "mlock"), "leak"


@pytest.mark.extended
def test_a_checkout_that_is_installed_already_builds_in_pips_environment(checkout, tmp_path):
    """That environment takes whatever an editable install has added off the path, PYTHONPATH's copy of it too."""
    hiding = (
        f"import sys\nsys.path[:] = [p for p in sys.path if p not in {(str(checkout.path), str(ROOT))}]\n"
    )
    (tmp_path / "sitecustomize.py").write_text(hiding)
    checkout.kernels.unlink()
    assert checkout.build(PYTHONPATH=str(tmp_path)) == [KERNELS.name]


def finds_the_leak(result):
    return result.returncode == 23 and "(mlock.c:6)" in result.stderr and "preload" not in result.stderr


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("mpool/_kernels/core/tree.py", "\n", "\n# A change.\n"),
        ("mpool/_native/layout.py", "\nCACHE_LINE = ", "\nCACHE_LINE = 2 * "),
        ("leakcheck/_ledger/layout.py", "\nRUN_SLOTS = ", "\nRUN_SLOTS = 2 * "),
        ("leakcheck/_ledger/layout.py", "class Record(Struct):\n", "class Record(Struct):\n    more: I64\n"),
        ("leakcheck/_watcher/roles.py", "REGISTERS = ", "REGISTERS = 10 + "),
        ("btl/_core/regions.py", "REMOTE_ATOMIC = 8", "REMOTE_ATOMIC = 16"),
    ],
)
def test_kernels_that_are_out_of_date_are_refused(checkout, name, old, new):
    checkout.edit(name, old, new)
    assert checkout.start_error() == (
        f"cannot load mpool's kernels: the source of {checkout.kernels} has changed since it was built."
        " Run `make build` in its checkout."
    )


def test_uring_is_unavailable_while_its_library_is_out_of_date_or_missing(checkout):
    program = ("-c", "import btl; btl.find('uring').open()")
    checkout.edit("btl/_transports/uring/slots.c", "\n", "\n * A change.\n")
    assert "has changed since it was built. Run `make build`" in checkout.python(*program).stderr
    assert checkout.build(CC="cc -Wall -Wextra -Werror") == [Path(LIBRARY).name]
    assert checkout.python(*program).stderr == ""
    shutil.rmtree(checkout.path / "btl/_transports/uring/lib")
    assert "UnavailableError: uring is unavailable" in checkout.python(*program).stderr


def test_other_changes_need_no_build_and_no_compiler(checkout):
    for name in ("mpool/_api/pool.py", "btl/_core/native_calls.py", "leakcheck/_watcher/protocol.py"):
        checkout.edit(name, "\n", "\n# A change.\n")
    (checkout.path / "mpool/_kernels/core/tree.py").touch()
    (checkout.path / "mpool/_kernels/core/.#tree.py").symlink_to("an editor's lock")
    assert (checkout.start_error(), checkout.build(PATH="", CC="")) == ("", [])


def test_kernels_that_are_missing_or_damaged(checkout):
    checkout.kernels.write_bytes(b"")
    assert checkout.start_error() == f"cannot load mpool's kernels: {checkout.kernels}: file too short."
    shutil.rmtree(checkout.kernels.parent)
    assert checkout.start_error().endswith("has not been built. Run `make build` in its checkout.")
    assert checkout.start_error(MPOOL_DEBUG="1").endswith("Run `make build-checked` in its checkout.")
    shutil.rmtree(checkout.path / "mpool/_kernels")  # As in a wheel.
    assert "MPOOL_DEBUG asks for and only a checkout has" in checkout.start_error(MPOOL_DEBUG="1")


@pytest.mark.extended
def test_a_watcher_that_is_out_of_date_is_refused_until_it_alone_is_built_again(checkout, leaky):
    checkout.edit(next(checkout.path.glob("leakcheck/_watcher/c/**/*.h")), "", "/* A change. */\n")
    assert f"the source of {checkout.watcher} has changed" in checkout.leakcheck(*leaky).stderr
    assert [checkout.build(), checkout.build()] == [[checkout.watcher.name], []]
    assert finds_the_leak(checkout.leakcheck(*leaky))


@functools.cache
def fingerprints_before():
    return run([sys.executable, FINGERPRINTS], env={"MPOOL_DEBUG": ""}).stdout.splitlines()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "old", "new", "changed", "unchanged"),
    [
        ("_kernels/core/tree.py", "\n", "\n# A change.\n", None, "priority"),
        ("_kernels/core/tree.py", "0x7FEB352D", "0x7FEB352F", "priority", "tree_insert"),
        ("_kernels/core/tree.py", "MOST_CHECKED = ", "MOST_CHECKED = 1 + ", "check_tree", "priority"),
        (
            "_kernels/core/tree.py",
            "priority(index: RegionIndex) -> int",
            "priority(index: RegionIndex) -> float",
            "tree_join",
            "precedes",
        ),
        (
            "_native/layout.py",
            "class Node(Struct):\n",
            "class Node(Struct):\n    more: I64\n",
            "node_at",
            "priority",
        ),
        (
            "_native/layout.py",
            "class Node(Struct):\n",
            "class Node(Struct):\n    more: I64\n",
            "tree_join",
            "priority",
        ),
        ("_kernels/compiler/intrinsics.py", '"release"', '"seq_cst"', "priority", None),
    ],
)
def test_a_rebuild_compiles_the_kernels_that_a_change_reaches(checkout, name, old, new, changed, unchanged):
    checkout.edit(f"mpool/{name}", old, new)
    now = checkout.python(FINGERPRINTS, PYTHONPATH=str(checkout.path)).stdout.splitlines()
    reached = {line.split()[0] for line in set(now) - set(fingerprints_before())}
    assert now and unchanged not in reached
    assert changed in reached if changed else not reached


@pytest.mark.slow
def test_a_rebuild_makes_the_same_library_as_a_build_from_nothing(checkout):
    checkout.edit("mpool/_native/layout.py", "class Node(Struct):\n", "class Node(Struct):\n    more: I64\n")
    assert checkout.build() == [KERNELS.name]
    rebuilt = checkout.kernels.read_bytes()
    shutil.rmtree(checkout.kernels.parent)
    checkout.build()
    assert rebuilt == checkout.kernels.read_bytes() != KERNELS.read_bytes()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"PATH": "", "CC": ""}, "needs a C compiler, and there is none on PATH."),
        ({"CC": "/nonexistent/cc"}, "needs a C compiler, and CC names /nonexistent/cc, which was not found."),
        ({"CC": "false"}, ".so failed."),
    ],
)
def test_a_build_with_no_working_compiler_says_so_and_marks_nothing_as_built(checkout, leaky, env, message):
    checkout.edit("leakcheck/_ledger/layout.py", "\nVERSION = ", "\nVERSION = 1 + ")
    result = checkout.python("tools/build_libraries.py", **env)
    assert result.returncode == 1 and message in result.stderr.splitlines()[-1], result.stderr
    assert "Traceback" not in result.stderr
    assert f"the source of {checkout.watcher} has changed" in checkout.leakcheck(*leaky).stderr


@pytest.mark.parametrize("name", ["a b", "a:b", "$LIB"])
def test_a_watcher_in_a_folder_that_ld_preload_cannot_name(tmp_path, leaky, name):
    checkout = Checkout(tmp_path / name)
    assert finds_the_leak(result := checkout.leakcheck(*leaky)), result.stderr
    text = " ".join(checkout.leakcheck(*leaky, TMPDIR=str(checkout.path)).stderr.split())
    assert text.count("has a space, a colon or a dollar sign") >= 2 and "Set TMPDIR to another folder" in text


def test_libraries_on_a_noexec_mount(checkout, leaky):
    remount = 'mount --bind "$0" "$0" && mount -o remount,bind,noexec "$0" && cd "$0" && exec "$@"'
    under = [need_program("unshare"), "-rm", "sh", "-c", remount, checkout.path]
    if (trial := run([*under, "true"])).returncode:
        pytest.skip(f"cannot make a mount namespace: {trial.stderr}")
    assert finds_the_leak(result := checkout.leakcheck(*leaky, under=under)), result.stderr
    assert "is mounted noexec" in checkout.leakcheck(*leaky, under=under, TMPDIR=str(checkout.path)).stderr
    assert checkout.start_error(under=under).startswith(f"cannot load mpool's kernels: {checkout.kernels}: ")


def needed_by(library):
    names = re.findall(r"\(NEEDED\).*\[(\w+)", run([need_program("readelf"), "-d", library]).stdout)
    return set(names) - {"ld", "libc", "libdl", "libpthread"}


def assert_the_watcher_is_sound(checkout, leaky):
    for function in ("syscall", "dlsym"):
        code = run([need_program("objdump"), f"--disassemble={function}", checkout.watcher]).stdout
        assert re.search(r"jmp +\*%r|\bbr\s+x", code), f"{function} must end in a jump to libc's"
    assert needed_by(checkout.watcher) == set()
    assert finds_the_leak(checkout.leakcheck(*leaky))


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["cc", "mpicc.openmpi", "bin/*-linux-gnu-gcc", "bin/clang"])
def test_the_watcher_builds_with_no_warning_and_needs_only_libc(checkout, leaky, compiler):
    if "/" in compiler:
        prefix = Path(sys.prefix, "compilers")
        compiler = next(prefix.glob(compiler), None) or pytest.skip(
            f"no newest compilers: micromamba create -p {prefix} -c conda-forge gcc_impl_linux-64 clang"
        )
    checkout.watcher.unlink()
    checkout.build(CC=f"{need_program(compiler)} -Wall -Werror")
    assert_the_watcher_is_sound(checkout, leaky)


@pytest.mark.extended
def test_a_watcher_built_for_an_older_glibc_works_and_waits_for_no_lock_of_the_loaders(
    checkout, leaky, tmp_path
):
    compiler = next(OLD_GLIBC.glob("bin/*-linux-gnu-gcc"), None) or pytest.skip(
        f"no gcc for glibc 2.28: micromamba create -p {OLD_GLIBC} -c conda-forge"
        " gcc_impl_linux-64 sysroot_linux-64=2.28"
    )
    checkout.watcher.unlink()
    checkout.build(CC=f"{compiler} -Wall -Werror")
    assert_the_watcher_is_sound(checkout, leaky)
    versions = re.findall(r"GLIBC_2\.(\d+)", run(["objdump", "-T", checkout.watcher]).stdout)
    assert max(map(int, versions)) <= 28
    mpi = compile_c(NATIVE / "middleware.c", tmp_path / "libmpi.so.40", "-shared", "-fPIC")
    plugin = compile_c(NATIVE / "eager_plugin.c", tmp_path / "plugin.so", "-shared", "-fPIC", mpi)
    host, forks = compile_c(NATIVE / "host.c", tmp_path / "host"), tmp_path / "forks"
    for command in ([host, plugin], [compile_c(NATIVE / "forks.c", forks, mpi), "40"]):
        result = checkout.leakcheck("--require-activity=yes", *command)
        assert (result.returncode, result.stderr) == (0, "")


def test_the_kernels_need_only_libc_and_the_baseline_cpu():
    assert needed_by(KERNELS) == set()
    instructions = run([need_program("objdump"), "-d", KERNELS]).stdout
    assert "<mpool_c_acquire>:" in instructions
    assert re.findall(r"%ymm|\tvmov|lzcnt|popcnt|\tshlx|\tandn ", instructions) == []


@pytest.mark.extended
def test_a_debugger_names_a_kernel_and_unwinds_through_it():
    steps = ("set breakpoint pending on", "break mpool_heap_alloc", "run", "stepi 12", "backtrace")
    command = [need_program("gdb"), "-nx", "-batch", *(f"--eval-command={step}" for step in steps)]
    output = run([*command, "--args", sys.executable, *START]).stdout
    assert re.search(r"^#\d .* in mpool_heap_alloc .*\bPy_RunMain\b", output, re.M | re.S), output


def test_the_kernels_learn_the_page_size_only_from_the_layouts_and_nothing_of_the_python_that_builds_them():
    """One build serves every interpreter of a checkout, and a build for Arm is also for other machines' pages."""
    sources = [ROOT / "mpool/_native/layout.py", *ROOT.glob("mpool/_kernels/*/**/*.py")]
    forbidden = (
        r"^(?:import|from) (?:sys|sysconfig|resource)\b|sysconf\(|^from btl\S* import (?:\([^)]*|.*)\bPAGE\b"
    )
    assert [path.name for path in sources if re.search(forbidden, path.read_text(), re.M)] == []


@pytest.mark.slow
def test_kernels_for_another_page_size_are_compiled_with_that_size(checkout):
    """Linux here has its own pages, but a heap needs only that its page be a multiple of those."""
    other = Path(kernels_library(4 * PAGE, is_checked=False).path).name
    output = checkout.kernels.with_name(other)
    script = ("-P", "mpool/_kernels/__main__.py", 4 * PAGE, f"{checkout.kernels}.parts", output, "cc")
    assert checkout.python(*script, PYTHONPATH=str(checkout.path), NUMBA_DISABLE_JIT="1").returncode == 0
    shutil.rmtree(checkout.path / "mpool/_kernels")
    result = checkout.python(TESTS / "mpool/programs/larger_pages.py", PYTHONPATH=str(checkout.path))
    assert result.stdout == f"{other} {8 * PAGE}\n", result.stderr
