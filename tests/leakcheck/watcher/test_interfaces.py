"""Each watched interface, with the real library. Verbs is in tests/guest."""

import sys

import pytest
from watched import SIZE, SOURCES, Watched, built, line, mpi_launcher_and_program, place

from support import PAGE, need_program, run

slow = pytest.mark.slow
PROGRAMS = {
    "mlock.c": ("mlock", (), "unknown twice freed reallocated"),
    "uring.c": ("io_uring_register_buffers", ("-luring",), "unknown twice unmapped freed"),
    "ucx.c": ("ucp_mem_map", ("-lucp",), "twice unmapped freed"),
    "fabric.c": ("fi_mr_reg", ("-lfabric",), "unmapped freed"),
}


def program(source):
    return built(source, *PROGRAMS[source][1])


@pytest.mark.parametrize("source", PROGRAMS)
def test_a_leak_is_caught_at_its_line_and_its_twin_passes(source):
    leaking = Watched(program(source), "leak")
    kind = "possible" if source == "ucx.c" else "definite"  # That program ends with _exit.
    leaking.assert_leak(source, PROGRAMS[source][0], kind=kind)
    twin = Watched(program(source), "correct")
    twin.assert_clean(made=leaking.leaks[0]["blocks"])


@pytest.mark.parametrize(
    ("source", "case"), [(source, case) for source, (*_, cases) in PROGRAMS.items() for case in cases.split()]
)
def test_a_misuse_is_caught_at_its_line(source, case):
    Watched(program(source), case).assert_error(source, case)


@pytest.mark.parametrize("source", ["ucx.c", "fabric.c"])
def test_what_outlives_its_context_is_one_definite_leak(source):
    watched = Watched(program(source), "closed")
    (leak,) = watched.leaks
    assert (leak["kind"], place(leak["stack"]), watched.errors) == ("definite", line(source, "made"), [])
    assert [place(each["stack"]) for each in leak["related"]] == [line(source, "closed")]


@pytest.mark.parametrize(
    ("source", "case", "kind"),
    [("uring.c", "closed", "closed-while-held"), ("mlock.c", "unmapped", "unmapped-while-held")],
)
def test_what_the_kernel_cleans_up_is_a_warning(source, case, kind):
    Watched(program(source), case).assert_warning(source, case, kind)
    assert Watched("--fail-on-warnings=yes", program(source), case).status == 23


def test_valgrind_passes_the_lock_that_we_catch():
    strictest = "--leak-check=full", "--errors-for-leak-kinds=all", "--error-exitcode=23"
    result = run([need_program("valgrind"), *strictest, program("mlock.c"), "leak"])
    assert result.returncode == 0 and "no leaks are possible" in result.stderr
    Watched(*strictest, program("mlock.c"), "leak").assert_leak("mlock.c", "mlock")


@pytest.mark.parametrize(
    "shape", ["in-pieces", "all-at-once", "again", "remapped", "not-remapped", "munlockall"]
)
def test_locks_end_as_the_kernel_ends_them(shape):
    Watched(built("lock_shapes.c"), shape).assert_clean()
    unfinished = Watched(built("lock_shapes.c"), shape, "unfinished")
    assert (sum(leak["nbytes"] for leak in unfinished.leaks), unfinished.errors) == (2 * PAGE, [])


@pytest.mark.parametrize("shape", ["nested", "one-start", "thousands", "one-page", "map-locked", "refused"])
def test_balanced_locks_pass_although_the_kernel_does_not_count_them(shape):
    Watched(built("lock_shapes.c"), shape).assert_clean()


@pytest.mark.parametrize(
    ("size", "offset", "count", "is_lost"),
    [
        (32, 0, 32, True),
        (200, 100, 8, True),
        (5 * PAGE, 3 * PAGE, 8, True),
        (2 * PAGE, 16 - PAGE, 3 * PAGE, True),
        (32, 16 - PAGE, 2 * PAGE, False),  # Those pages may have been locked for a neighbour.
    ],
)
def test_a_freed_block_is_reported_if_the_lock_was_its_own(size, offset, count, is_lost):
    watched = Watched(built("blocks.c"), size, offset, count)
    assert [error["kind"] for error in watched.errors] == ["unmapped-while-held"] * is_lost, watched.text


def test_a_block_of_mpis_is_known_in_free_although_malloc_did_not_make_it():
    job = built("over_middleware.c", str(built("middleware.c", "-shared", "-fPIC", name="libmpi.so.40")))
    assert [error["kind"] for error in Watched(job, "pooled").errors] == ["mismatched-free"]


def test_slots_of_a_ring_are_replaced_one_by_one():
    watched = Watched(program("uring.c"), "sparse")
    watched.assert_leak("uring.c", "io_uring_register_buffers_update_tag", mark="sparse", nbytes=SIZE // 2)


@pytest.mark.parametrize(("case", "made"), [("allocated", 1), ("empty", 0)])
def test_ucx_passes_where_it_maps_none_of_the_programs_memory(case, made):
    Watched(program("ucx.c"), case).assert_clean(made=made)


def made_up_verbs():
    versions = f"-Wl,--version-script={SOURCES / 'made_up_verbs.map'}"
    return built("made_up_verbs.c", str(built("made_up_verbs.c", "-shared", "-fPIC", "-DLIBRARY", versions)))


def test_a_region_from_an_unwatched_call_may_be_released():
    Watched(made_up_verbs(), "unwatched").assert_clean(made=0)


def test_a_handle_that_passed_through_two_calls_is_released_by_one():
    Watched(made_up_verbs(), "twice").assert_error("made_up_verbs.c", "twice")


@pytest.mark.parametrize("case", ["plain", "iova", "again"])
def test_only_an_on_demand_region_may_lose_its_memory(case):
    Watched(made_up_verbs(), case, "on-demand").assert_clean()
    assert [error["kind"] for error in Watched(made_up_verbs(), case).errors] == ["unmapped-while-held"]


@pytest.mark.parametrize("provider", ["tcp;ofi_rxm", pytest.param("sockets", marks=slow)])
def test_each_libfabric_call_counts_once_through_any_layers(provider):
    watched = Watched(program("fabric.c"), "other-calls", provider)
    assert {
        (leak["stack"][0]["function"], place(leak["stack"]), leak["nbytes"]) for leak in watched.leaks
    } == {
        ("fi_mr_regv", line("fabric.c", "vector"), SIZE),
        ("fi_mr_regattr", line("fabric.c", "attributes"), SIZE),
    }
    assert watched.made == 2


@pytest.mark.parametrize("flavour", ["openmpi", "mpich"])
def test_an_mpi_leak_is_caught_in_each_rank_and_its_twin_passes(flavour):
    launcher, job = mpi_launcher_and_program(flavour)
    leaking = Watched(launcher, "-n", "2", job, "leak")
    leaking.assert_leak("mpi.c", "MPI_Alloc_mem", nbytes=2 * SIZE, after=["closed"])
    assert {leaking.report["processes"][index]["rank"] for index in leaking.leaks[0]["processes"]} == {0, 1}
    Watched(launcher, "-n", "2", job, "correct").assert_clean(made=2)


@pytest.mark.parametrize("flavour", [pytest.param("openmpi", marks=slow), "mpich"])
@pytest.mark.parametrize("case", ["freed", "twice", "unknown", "callback"])
def test_mpi_memory_must_go_to_mpi_free_mem_once(flavour, case):
    launcher, job = mpi_launcher_and_program(flavour)
    watched = Watched(launcher, "-n", "1", job, case)
    if case == "callback":
        watched.assert_clean(made=1)
    else:
        watched.assert_error("mpi.c", case)
    assert case == "unknown" or watched.leaks == []


def test_mpi4py_gives_the_python_line(project):
    pytest.importorskip("mpi4py")
    script = project.write("job.py", "from mpi4py import MPI\ndef stage():\n    MPI.Alloc_mem(64)\nstage()\n")
    (leak,) = Watched(need_program("mpirun.openmpi"), "-n", "1", sys.executable, script).leaks
    frames = [(frame["function"], frame["file"], frame["line"]) for frame in leak["stack"]]
    assert frames[0][0] == "MPI_Alloc_mem" and "mpi4py" in leak["stack"][1]["library"]
    assert frames[-2:] == [("stage", str(script), 3), ("<module>", str(script), 4)]


def test_a_call_inside_another_counts_once_and_a_library_may_keep_its_own():
    """No library here pins for itself without an adapter, so this one is made up. The guest has real ones."""
    library = built("middleware.c", "-shared", "-fPIC", name="libmpi.so.40")
    job = built("over_middleware.c", str(library))
    correct = Watched(job, "correct")
    correct.assert_clean(made=2)
    assert f"kept {SIZE:,} bytes in 1 registrations of their own" in correct.text
    Watched(job, "leak").assert_leak("over_middleware.c", "MPI_Alloc_mem")
