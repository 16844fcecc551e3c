"""The hooks beside the libraries that patch libc too, in either order. Each goes on seeing what it needs."""

import importlib.util
import sys
from pathlib import Path

import pytest

from driven import LOOPBACK
from support import need_program

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("uring", "hooked")]

QUIET = {**LOOPBACK, "UCX_LOG_LEVEL": "error", "NIXL_LOG_LEVEL": "ERROR", "UCX_TLS": "self,tcp"}
# Open MPI patches libc only where it has a cache to keep, as with UCX.
PATCHING_MPI = {
    "OMPI_MCA_pml": "ucx",
    "OMPI_MCA_pml_ucx_tls": "any",
    "OMPI_MCA_pml_ucx_devices": "any",
    "OMPI_MCA_ess_singleton_isolated": "1",
    "UCX_TLS": "self",
}


def installed(path):
    """.ci/run installs these apart from the system's."""
    path = Path(sys.prefix, path)
    return str(path) if path.exists() else pytest.skip(f"{path} is not installed")


def environment_for(library):
    match library:
        case "ucx":
            need_program("ucx_info")
        case "ucx from its wheel":
            return {"UCS_LIBRARY": installed("ucx/libucx/lib/libucs.so.0")}
        case "nixl" if not importlib.util.find_spec("nixl_cu12"):
            pytest.skip("nixl-cu12 is not installed")
        case "openmpi":
            need_program("mpirun.openmpi")
            return PATCHING_MPI
        case "mpich":
            return {"MPI4PY_LIBMPI": installed("mpich/lib/libmpi.so.12"), "MPIR_CVAR_CH4_NETMOD": "ucx"}
        case "libfabric":
            return {"FABRIC_LIBRARY": installed("libfabric/lib/libfabric.so.1")}
    return {}


@pytest.mark.parametrize("first", [["ours"], []], ids=["after_us", "before_us"])
@pytest.mark.parametrize("library", ["ucx", "ucx from its wheel", "nixl", "openmpi", "mpich", "libfabric"])
def test_both_see_what_they_need(program, library, first):
    ending = {"nixl": ["exit_at_once"]}.get(library, ["mpi_finalize", "ours"] * ("mpi" in library))
    steps = [*first, library.split()[0], "ours", "theirs", *ending]
    result = program("beside_patchers", *steps, env=QUIET | environment_for(library))
    printed = [line for line in result.stdout.splitlines() if line.startswith(("ours", "theirs"))]
    assert printed == [
        {"ours": "ours: hits", "theirs": "theirs: heard"}[step]
        for step in steps
        if step in ("ours", "theirs")
    ]
    assert "hooks have stopped" not in result.stderr
