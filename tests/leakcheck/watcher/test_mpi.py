"""MPI's windows and sessions, with Open MPI and MPICH, from C, Fortran and Python."""

import sys

import pytest
from sources import PROGRAMS
from watched import (
    LOOPBACK,
    SHARED,
    SIZE,
    SOURCES,
    Watched,
    built,
    line,
    mpi4py_launcher_and_environment,
    mpi_launcher_and_program,
    place,
)

from support import need_program, run

pytestmark = pytest.mark.extended

slow = pytest.mark.slow
FORMS = ["create", "allocate", "allocate_shared", "create_dynamic"]
LARGE_FORMS = ["create_c", "allocate_c", "allocate_shared_c"]
each_flavour = pytest.mark.parametrize("flavour", [pytest.param("openmpi", marks=slow), "mpich"])


def job(flavour, source, *arguments, ranks=2):
    launcher, program = mpi_launcher_and_program(flavour, source)
    return Watched(launcher, "-n", str(ranks), program, *arguments)


@pytest.mark.parametrize(
    ("flavour", "form"),
    [
        *(("mpich", form) for form in FORMS),
        ("openmpi", "allocate"),
        *(pytest.param("openmpi", form, marks=slow) for form in FORMS if form != "allocate"),
        *(pytest.param("mpich", form, marks=slow) for form in LARGE_FORMS),
        *(pytest.param("abi", form, marks=slow) for form in ("allocate_c", "create_dynamic")),
    ],
)
def test_a_leaked_window_is_one_finding_at_its_line_and_its_twin_passes(flavour, form):
    is_dynamic = form == "create_dynamic"
    leaking = job(flavour, "windows.c", form, "leak")
    after = ["closed", "attached"] if is_dynamic else ["closed"]
    leaking.assert_leak("windows.c", f"MPI_Win_{form}", mark=form, nbytes=2 * SIZE, after=after)
    assert (leaking.leaks[0]["blocks"], leaking.leaks[0]["origins"]) == (2, ["window (MPI)"])
    job(flavour, "windows.c", form, "correct").assert_clean(made=2 * (2 + is_dynamic))


@each_flavour
@pytest.mark.parametrize(
    ("form", "case"), [("create", "freed"), ("create", "returned"), ("create_dynamic", "freed")]
)
def test_memory_that_goes_under_a_window_is_one_error_at_its_line(flavour, form, case):
    job(flavour, "windows.c", form, case).assert_misuse("windows.c", case, "unmapped-while-held")


@each_flavour
@pytest.mark.parametrize(
    ("form", "case"), [("create_dynamic", "detached"), ("empty", "freed"), ("create", "callback")]
)
def test_memory_may_go_once_it_is_in_no_window(flavour, form, case):
    job(flavour, "windows.c", form, case).assert_clean()


@pytest.mark.parametrize(
    ("order", "last"), [("outlives", "ended"), ("inside", "finalized"), ("alone", "ended")]
)
def test_mpi_is_open_until_the_world_and_every_session_have_ended(order, last):
    job("mpich", "sessions.c", order, ranks=1).assert_clean(made=1)
    job("mpich", "sessions.c", order, "leak", ranks=1).assert_leak(
        "sessions.c", "MPI_Alloc_mem", after=[last]
    )


@slow
@pytest.mark.parametrize("flags", [["-DBINDINGS=mpi"], ["-DBINDINGS=mpi_f08", "-DTYPED"]])
def test_a_fortran_leak_is_the_programs_and_not_its_bindings(tmp_path, flags):
    need_program("gfortran")
    result = run([need_program("mpif90.openmpi"), "-g", *flags, SOURCES / "mpi.F90", "-o", tmp_path / "job"])
    assert result.returncode == 0, result.stderr
    command = "mpirun.openmpi", "-n", "2", tmp_path / "job"
    assert {
        (leak["stack"][0]["function"], place(leak["stack"])) for leak in Watched(*command, "leak").leaks
    } == {
        ("MPI_Alloc_mem", line("mpi.F90", "block")),
        ("MPI_Win_allocate", line("mpi.F90", "window")),
    }
    Watched(*command).assert_clean(made=4)


@pytest.mark.parametrize("flavour", ["openmpi", "mpich"])
def test_mpi4py_windows_are_caught_at_their_python_lines(flavour):
    """Open MPI 4 has no large-count forms, and mpi4py's weak references to them find the watcher's."""
    launcher, env = mpi4py_launcher_and_environment(flavour)
    script = PROGRAMS / "mpi_windows.py"
    command = launcher, "-n", "2", sys.executable, script
    leaking = Watched(*command, "leak", env=env)
    assert sorted(place(leak["stack"]) for leak in leaking.leaks) == [line(script, form) for form in FORMS]
    assert (leaking.errors, {leak["nbytes"] for leak in leaking.leaks}) == ([], {2 * 4096})
    Watched(*command, "correct", env=env).assert_clean(made=10)


@slow
def test_mpi4py_learns_the_truth_about_sessions():
    launcher, _ = mpi4py_launcher_and_environment("openmpi")
    source = "from mpi4py import MPI\ntry: MPI.Session.Init().Finalize()\nexcept Exception as error: print(repr(error))"
    command = launcher, "-n", "1", sys.executable, "-c", source
    assert Watched(*command).output == run(command, env=LOOPBACK).stdout


@pytest.mark.parametrize(
    ("name", "is_mpi"),
    [
        ("libopen_mpi.so.0", True),
        ("libmpi_abi.so.1", True),
        ("libmpi_intel.so.12", True),
        ("libmpi_gnu_123.so.12", True),
        ("libmpi_mpifh.so.40", False),
    ],
)
def test_an_mpi_library_is_known_by_its_name_and_its_bindings_are_not_taken_for_one(name, is_mpi):
    watched = Watched(built("over_middleware.c", str(built("middleware.c", *SHARED, name=name))), "correct")
    assert watched.status == (0 if is_mpi else 23), watched.text
