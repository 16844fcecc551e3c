"""Allocators whose operator delete never calls free."""

import pytest
from watched import SHARED, Watched, built

from support import need_program, run

pytestmark = pytest.mark.extended

slow = pytest.mark.slow
ASAN = "-fsanitize=address"
ALLOCATORS = {
    "glibc": ((), None),
    "asan": ((ASAN,), None),
    "static-asan": ((ASAN, "-static-libasan", "-rdynamic"), None),  # As clang links it.
    "jemalloc": ((), "libjemalloc.so.2"),
    "tcmalloc": ((), "libtcmalloc_minimal.so.4"),
    "jemalloc-bound-early": (("-Wl,-z,now,-z,relro",), "libjemalloc.so.2"),
}


def need_library(library):
    if library and "/" not in run([need_program("cc"), f"-print-file-name={library}"]).stdout:
        pytest.skip(f"{library} is not installed")


@pytest.mark.parametrize(
    "way", ["sized", *(pytest.param(way, marks=slow) for way in ("aligned", "array", "free", "realloc"))]
)
@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_block_that_goes_while_registered_is_one_error_at_its_line(allocator, way):
    flags, library = ALLOCATORS[allocator]
    need_library(library)
    program, env = (
        built("deletes.cc", *flags, "-lstdc++"),
        {"LD_PRELOAD": library or "", "ASAN_OPTIONS": "detect_leaks=0"},
    )
    watched = Watched(program, way, env=env)
    watched.assert_misuse("deletes.cc", way, "unmapped-while-held")
    assert [frame["function"] for frame in watched.errors[0]["stack"][1:]] == ["main"], watched.text
    Watched(program, way, "correct", env=env).assert_clean(made=1)


@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc"])
def test_a_later_plugin_is_seen_to_delete_a_block_where_small_ones_were(allocator):
    _, library = ALLOCATORS[allocator]
    need_library(library)
    plugin = built("deleting_plugin.cc", *SHARED, "-lstdc++")
    env = {"LD_PRELOAD": library, "MALLOC_CONF": "dirty_decay_ms:0"}  # So that jemalloc joins free pages.
    watched = Watched(built("host.c"), plugin, env=env)
    watched.assert_misuse("deleting_plugin.cc", "deleted", "unmapped-while-held")


@pytest.mark.parametrize("allocator", ["jemalloc", "tcmalloc"])
def test_operator_delete_is_redirected_so_that_no_slow_hook_is_needed(allocator):
    _, library = ALLOCATORS[allocator]
    need_library(library)
    watched = Watched(built("whose_delete.c"), library, env={"LD_PRELOAD": library})
    assert "leakcheck-watcher-" in watched.output, watched.text
