"""The hooks see every change that libc makes, and do no harm. Patches last for ever, so each test runs in a child."""

import os
import re
import sys

import pytest

from support import TESTS, need_program, run

pytestmark = pytest.mark.usefixtures("uring", "hooked")
extended, slow = pytest.mark.extended, pytest.mark.slow
on_x86 = [] if os.uname().machine == "x86_64" else [pytest.mark.skip(reason="the patch is x86 code")]

PROGRAMS = TESTS / "mpool/programs"
UNDER_HOOKS = [sys.executable, PROGRAMS / "under_hooks.py"]
# Each is told to give freed pages back to Linux at once.
ALLOCATORS = {
    "glibc": (None, {"MALLOC_MMAP_THRESHOLD_": "200000"}),
    "jemalloc": ("libjemalloc.so.2", {"MALLOC_CONF": "dirty_decay_ms:0,muzzy_decay_ms:0"}),
    "tcmalloc": ("libtcmalloc_minimal.so.4", {"TCMALLOC_AGGRESSIVE_DECOMMIT": "true"}),
    "mimalloc": ("libmimalloc.so.2", {"MIMALLOC_PAGE_RESET": "1", "MIMALLOC_PURGE_DELAY": "0"}),
    "asan": ("libasan.so", {"ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=0"}),
}


def output_of(*command, **options):
    result = run(command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return " ".join(result.stdout.split())


@extended
@pytest.mark.parametrize("is_contained", [False, True])
@pytest.mark.parametrize("ways", ["array address from_c", "tensor"])
def test_default_hits_make_no_system_call_and_only_bare_addresses_get_a_userfaultfd(
    monitor, tmp_path, ways, is_contained
):
    if ways == "tensor":
        pytest.importorskip("torch")
    container = [sys.executable, PROGRAMS / "in_a_container.py"] * is_contained
    command = [*container, sys.executable, PROGRAMS / "traced_hits.py", *ways.split()]
    printed = output_of(need_program("strace"), "-o", tmp_path / "trace", *command)
    is_bare = {way: way in ("address", "from_c") for way in ways.split()}
    assert printed == " ".join(f"{way} 99 {is_bare[way] and not is_contained}" for way in is_bare)
    between = re.findall(
        r"the hits begin[^\n]*\n(.*?)[^\n]*the hits end", (tmp_path / "trace").read_text(), re.S
    )
    # Python's own lock is no part of a hit. A call through ctypes lets go of it, and the reaper may be waiting.
    assert [re.sub(r"futex\(.*\n", "", calls) for calls in between] == [""] * len(is_bare)


@pytest.mark.parametrize(
    ("cases", "expected"),
    [
        ("is_patched every_way is_patched", "pristine hits patched"),
        ("mprotect growing_in_place", "refused refused True True"),
        ("with_the_lock_held", "True True True"),
        ("in_signal_handlers", "True True"),
        ("in_children", "True True hits"),
        ("after_finalize", "True hits"),
        ("at_exit", "0"),
        ("interrupt_the_installing every_way", "True hits"),
        ("keep_a_page remove_the_patch replace_that_page every_way", "True hits"),
        pytest.param("patch_as_gvisor every_way", "hits", marks=on_x86),
    ],
)
def test_with_userfaultfd_blocked(cases, expected):
    assert output_of(*UNDER_HOOKS, *cases.split()) == expected


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("forbid_new_code", "this system forbids new executable memory"),
        ("forbid_mremap", "this system forbids replacing a page"),
        ("hide_a_site", r"the code of \S+ is not as expected"),
    ],
)
def test_where_they_cannot_be_had_nothing_is_patched_and_nothing_is_stale(obstacle, reason):
    printed = output_of(*UNDER_HOOKS, obstacle, "every_way", "is_patched", "why_not")
    assert re.match(f"misses pristine hooks: {reason}", printed)


@pytest.mark.parametrize(
    "cases", [pytest.param("keep_a_page patch_as_a_stranger replace_that_page", marks=on_x86)]
)
def test_hooks_that_a_stranger_bypasses_are_given_up_with_one_warning(program, cases):
    result = program("under_hooks", *cases.split(), "every_way", "why_not")
    assert result.stdout == "True\nmisses\nhooks: munmap does not reach them\n"
    assert result.stderr.count("hooks have stopped working") == 1


@pytest.mark.parametrize(
    "setting", [{"MPOOL_MONITOR": "userfaultfd"}, {"MPOOL_MONITOR": "off"}, {"MPOOL_CACHE": "owner"}]
)
def test_some_settings_patch_nothing(monitor, child, setting):
    source = """
        import numpy, mpool
        from mpool._freshness import patches
        with mpool.Runtime("uring") as runtime:
            array = numpy.ones(9)
            runtime.pool().register(array).release()
            runtime.pool().register_range(array.ctypes.data, 8).release()
        print(len(patches._patched))
    """
    assert child(source, env=setting).stdout == "0\n"


@pytest.mark.parametrize("change", ["heap_trimming", "realloc"])
def test_what_malloc_gives_back(program, change):
    assert program("pages_change_hands", change, "auto", "hooks").stdout == "b'new!' True\n"


def test_calls_that_pass_no_hook_are_still_caught_on_a_bare_address(monitor, program):
    program("inline_calls")


@pytest.mark.parametrize("count", [10, pytest.param(1000, marks=slow)])
def test_installing_them_while_other_threads_map(program, count):
    assert program("installs_under_threads", count, timeout=3000).stdout == f"{{0: {count}}}\n"


@pytest.mark.parametrize("rounds", [pytest.param(4000, marks=extended), pytest.param(1_000_000, marks=slow)])
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_no_hit_is_stale_under_any_allocator(monitor, allocator, rounds):
    """A sanitizer's malloc makes its own system calls, so there userfaultfd does the work."""
    library, env = ALLOCATORS[allocator]
    if library:
        path = run([need_program("cc"), f"-print-file-name={library}"]).stdout.strip()
        env = {
            **env,
            "LD_PRELOAD": path if os.path.isabs(path) else pytest.skip(f"{library} is not installed"),
        }
    blocked = [] if allocator == "asan" else ["blocked"]
    printed = output_of(
        sys.executable, PROGRAMS / "allocator_race.py", rounds, *blocked, env=env, timeout=3000
    )
    assert printed == f"0 stale of {rounds} {'with' if blocked else 'without'} hooks"


@extended
def test_under_leakcheck():
    command = [
        "leakcheck",
        "--error-exitcode=9",
        "--leak-check=no",
        *UNDER_HOOKS,
        "every_way",
        "in_children",
        "after_finalize",
    ]
    assert output_of(*command) == "hits True True hits True hits"


@slow
def test_under_valgrind_nothing_is_patched_and_nothing_is_stale():
    cases = ["every_way_that_valgrind_knows", "is_patched", "why_not"]
    printed = output_of(need_program("valgrind"), "-q", "--tool=none", *UNDER_HOOKS, *cases, timeout=600)
    assert printed == "misses pristine hooks: valgrind would not notice the patches"
