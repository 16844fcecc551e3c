"""The cache under UCX's hooks. Patches last as long as a process, so each test runs in a child."""

import importlib.util
import os
import re
import sys
from pathlib import Path

import pytest

from driven import LOOPBACK
from support import TESTS, need_program, run

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("uring")]

PROGRAMS = TESTS / "mpool/programs"
WHEEL = Path(sys.prefix) / "ucx"  # .ci/run installs it apart, so that Debian's UCX is tested too.
QUIET = {**LOOPBACK, "UCX_LOG_LEVEL": "error", "NIXL_LOG_LEVEL": "ERROR"}
# Open MPI patches libc only where it has a cache to keep, as with UCX.
PATCHING_MPI = {
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_pml_ucx_tls": "any",
    "OMPI_MCA_pml_ucx_devices": "any",
    "OMPI_MCA_ess_singleton_isolated": "1",
    "UCX_TLS": "self",
}


@pytest.fixture
def system():
    need_program("ucx_info")
    return QUIET


@pytest.fixture
def wheel():
    if not WHEEL.exists():
        pytest.skip("libucx-cu12 is not installed")
    return {**QUIET, "PYTHONPATH": os.pathsep.join(map(str, [TESTS, WHEEL]))}


@pytest.fixture(params=["system", "wheel"])
def ucx(request):
    """The environment in which the hooks come from that UCX."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def steps(program):
    def steps(names, env):
        return " ".join(program("beside_patchers", *names.split(), env=env, timeout=100).stdout.split())

    return steps


def test_hits_make_no_system_call(ucx, tmp_path):
    command = [sys.executable, PROGRAMS / "under_hooks.py", "hits"]
    result = run([need_program("strace"), "-o", tmp_path / "trace", *command], env=ucx)
    assert result.stdout == "from to 99\n", result.stderr
    assert re.search(r'write\(1, "from ".*\nwrite\(1, "to "', (tmp_path / "trace").read_text())


@pytest.mark.parametrize("case", ["only_the_request", "shared_and_file_mappings", "a_growing_heap"])
def test_what_is_kept(program, ucx, case):
    program("under_hooks", case, env=ucx)


@pytest.mark.parametrize(
    "change", ["munmap", "map_fixed", "madvise", "heap_trimming", "realloc", "torch_resize"]
)
def test_the_bytes_that_move_after_pages_change_hands(program, ucx, change):
    if change == "torch_resize":
        pytest.importorskip("torch")
    assert program("pages_change_hands", change, "auto", "hooks", env=ucx).stdout == "b'new!' True\n"


@pytest.mark.parametrize("change", ["raw_munmap", "dontneed_locked", "guard", "shm_remap"])
def test_changes_that_ucx_may_not_report_as_unmaps(program, ucx, change):
    assert program("under_hooks", "replaced_by", change, env=ucx).stdout == "new!\n"


def test_moving_a_mapping_to_a_fixed_address(program, wheel):
    """UCX 1.13 drops mremap's fifth argument, so this cannot be done at all under its hooks."""
    assert program("pages_change_hands", "mremap", "auto", "hooks", env=wheel).stdout == "b'new!' True\n"
    assert program("under_hooks", "replaced_by", "mremap_onto", env=wheel).stdout == "new!\n"


@pytest.mark.parametrize("rounds", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_the_remap_race(program, ucx, rounds):
    assert program("remap_race", rounds, "hooks", env=ucx, timeout=1500).stdout == f"0 stale of {rounds}\n"


def test_only_hooks_patches_libc(steps, ucx):
    if "PYTHONPATH" in ucx:
        ucx = {**ucx, "BTL_UCX_LIBRARY": str(WHEEL / "libucx/lib/libucp.so.0")}
    names = "ask auto check transport check is_patched finalize hooks is_patched check"
    assert steps(names, ucx) == "None miss miss pristine patched hit"


@pytest.mark.parametrize("source", ["system", "wheel"])
def test_the_transport_uses_the_same_ucx_as_the_hooks(steps, request, source):
    assert (
        steps("hooks check transport check versions", request.getfixturevalue(source)) == f"hit hit {source}"
    )


def test_auto_uses_the_hooks_once_ucx_has_installed_them(steps, system):
    assert steps("auto check ucx check dlclose check finalize auto check", system) == "miss hit hit hit"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("hooks check nixl check", "hit hit"),
        ("nixl hooks check", "hit"),
        ("nixl auto check transport check", "hit hit"),
    ],
)
def test_beside_nixl(steps, ucx, names, expected):
    if not importlib.util.find_spec("nixl_cu12"):
        pytest.skip("nixl-cu12 is not installed")
    assert re.findall("hit|miss|warning", steps(f"{names} exit_at_once", ucx)) == expected.split()


@pytest.mark.parametrize(
    ("names", "expected"), [("hooks check mpi check", "hit hit"), ("mpi hooks check", "hit")]
)
def test_beside_open_mpi_until_it_stops_reporting(steps, ucx, names, expected):
    need_program("mpirun")
    assert steps(f"{names} mpi_finalize check check", ucx | PATCHING_MPI) == f"{expected} warning miss miss"


def test_hooks_that_are_overwritten_are_not_trusted_until_they_work_again(steps, ucx):
    names = "hooks check unpatch check check repatch check unpatch check"
    assert steps(names, ucx) == "hit warning miss miss hit miss"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the patch is x86 code")
def test_an_unknown_patcher_is_not_overwritten(steps, system):
    assert re.fullmatch(
        r".*Another library has patched libc.*'owner'\.", steps("stranger hooks versions", system)
    )


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"UCX_MEM_EVENTS": "no"}, "UCX_MEM_EVENTS=no turns them off"),
        ({"UCX_MEM_MMAP_HOOK_MODE": "reloc"}, "no event came for munmap.*UCX_MEM_MMAP_HOOK_MODE"),
        ({"BTL_UCX_LIBRARY": "/nowhere"}, r"not a file.*mpool-leakcheck\[hooks\]"),
    ],
)
def test_the_error_says_how_to_get_them(steps, system, setting, expected):
    assert re.match(f"monitor='hooks' is not available.*{expected}", steps("hooks", system | setting))


def test_a_forked_child_has_hooks_of_its_own(steps, ucx):
    assert steps("hooks check thread_in_a_hook fork check", ucx) == "hit hit hit"


@pytest.mark.slow
def test_subscribing_waits_a_bounded_time_for_a_thread_that_is_gone(steps, system):
    assert steps("ucx thread_in_a_hook auto check", system) == "miss"


def test_python_ends_while_threads_unmap(steps, ucx):
    assert steps("hooks check churn check", ucx) == "hit hit"


def test_under_leakcheck(ucx):
    names = ["hooks", "check", "unpatch", "check", "finalize"]
    result = run(
        [
            "leakcheck",
            "--error-exitcode=9",
            "--leak-check=no",
            sys.executable,
            PROGRAMS / "beside_patchers.py",
            *names,
        ],
        env=ucx,
    )
    assert (result.returncode, result.stdout.split()) == (0, ["hit", "warning", "miss"]), result.stderr
