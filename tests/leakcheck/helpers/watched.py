"""Builds the programs in ../native, and runs them under the command."""

import json
import os
import sys
import tempfile
from pathlib import Path

import pytest

from support import TESTS, compile_c, need_program, run

SOURCES = TESTS / "leakcheck" / "native"
SIZE = 16384
MPICH = Path(sys.prefix, "mpich")
NEWEST = Path(sys.prefix, "newest")  # Current releases of liburing and rdma-core, from conda-forge.
SHARED = "-shared", "-fPIC"
LOOPBACK = {
    **dict.fromkeys(("FI_TCP_IFACE", "FI_SOCKETS_IFACE", "FI_UDP_IFACE", "UCX_NET_DEVICES"), "lo"),
    **dict.fromkeys(("OMPI_MCA_oob_tcp_if_include", "OMPI_MCA_btl_tcp_if_include", "HYDRA_IFACE"), "lo"),
    **dict.fromkeys(("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "IPATH_NO_BACKTRACE"), "1"),
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OPENMPI5_LAUNCHER": str(Path(sys.prefix, "openmpi5", "bin", "mpirun")),
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_opal_signal": "",  # Its handler allocates, so it hangs when free aborts.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "FI_PROVIDER": "tcp,ofi_rxm,sockets",
    "UCX_TLS": "self,sm",  # With TCP, MPICH can hang in MPI_Finalize.
    "UCX_HANDLE_ERRORS": "none",
    "LEAKCHECK_OPTS": "",
}
_folder = tempfile.TemporaryDirectory()
_built = {}


def built(source, *flags, name=None):
    """Compiled once for all tests."""
    if (source, flags, name) not in _built:
        for library in (flag[2:] for flag in flags if flag.startswith("-l")):
            if "/" not in run([need_program("cc"), f"-print-file-name=lib{library}.so"]).stdout:
                pytest.skip(f"lib{library}'s development files are not installed")
        output = Path(tempfile.mkdtemp(dir=_folder.name), name or Path(source).stem)
        _built[source, flags, name] = compile_c(SOURCES / source, output, *flags)
    return _built[source, flags, name]


def newest(library):
    """Returns the flags that build a program against a library's current release."""
    if not NEWEST.exists():
        pytest.skip(
            f"{library} is not installed: micromamba create -p {NEWEST} -c conda-forge liburing rdma-core"
        )
    return f"-I{NEWEST}/include", f"{NEWEST}/lib/lib{library}.so", f"-Wl,-rpath,{NEWEST}/lib"


# Debian installs these side by side. Its MPICH is older than the wheel's, and has Fortran, which the wheel lacks.
DEBIANS_MPI = {"openmpi": "openmpi", "mpich4": "mpich"}


def mpi_prefix(flavour):
    prefix = MPICH if flavour == "abi" else Path(sys.prefix, flavour)
    if not prefix.exists():
        pytest.skip(f"{prefix} is not installed. .ci/run shows how to get it")
    return prefix


def mpi_program(flavour, name):
    if flavour in DEBIANS_MPI:
        return need_program(f"{name}.{DEBIANS_MPI[flavour]}")
    return mpi_prefix(flavour) / "bin" / name


def mpi_flags(flavour):
    if flavour in DEBIANS_MPI:
        return run([mpi_program(flavour, "mpicc"), "-show"]).stdout.split()[1:]
    prefix = mpi_prefix(flavour)
    library = (
        ("-DMPI_ABI", f"{prefix}/lib/libmpi_abi.so") if flavour == "abi" else (f"{prefix}/lib/libmpi.so",)
    )
    return f"-I{prefix}/include", *library, f"-Wl,-rpath,{prefix}/lib"


def _mpi_launcher(flavour):
    launcher = mpi_program(flavour, "mpiexec.gforker" if flavour in ("mpich", "abi") else "mpirun")
    return SOURCES.parent / "programs" / "openmpi5_launcher.sh" if flavour == "openmpi5" else launcher


def mpi_launcher_and_program(flavour, source="mpi.c"):
    return _mpi_launcher(flavour), built(source, *mpi_flags(flavour))


def mpi4py_launcher_and_environment(flavour):
    pytest.importorskip("mpi4py")
    library = {"mpich": "libmpi.so.12", "openmpi5": "libmpi.so.40"}.get(flavour)
    env = {"MPI4PY_LIBMPI": str(mpi_prefix(flavour) / "lib" / library)} if library else {}
    env["PYTHONIOENCODING"] = "ascii:replace"  # MPICH's launcher stops reading at a byte above ASCII.
    return _mpi_launcher(flavour), env


def line(source, mark):
    lines = (SOURCES / source).read_text().splitlines()
    (number,) = (number for number, text in enumerate(lines, 1) if text.endswith(f"@{mark}"))
    return os.path.basename(source), number


def place(stack):
    """The first line of the tests' own."""
    frame = next(frame for frame in stack if frame["file"].startswith(str(SOURCES.parent)))
    return os.path.basename(frame["file"]), frame["line"]


class Watched:
    def __init__(self, *command, env=None, **options):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "report.json")
            gate = [sys.executable, "-m", "leakcheck", f"--json-file={path}", *command]
            result = run(gate, env=LOOPBACK | (env or {}), **{"cwd": folder, **options})
            assert path.exists(), result.stderr
            self.report = json.loads(path.read_text())
        self.status, self.output, self.text = result.returncode, result.stdout, result.stderr
        self.leaks, self.errors = self.report["leaks"], self.report["errors"]
        self.warnings = self.report["warning_records"]
        self.made = sum(process["made"] for process in self.report["processes"])

    def assert_clean(self, made=None):
        assert (self.status, self.leaks, self.errors, self.warnings) == (0, [], [], []), self.text
        assert made in (None, self.made)

    def assert_leak(self, source, function, *, mark="made", nbytes=SIZE, after=(), kind="definite"):
        """The one finding is a leak. It names the lines `after`, which took its memory or context."""
        assert (self.status, len(self.leaks), self.errors, self.warnings) == (23, 1, [], []), self.text
        (leak,) = self.leaks
        found = leak["kind"], leak["nbytes"], leak["stack"][0]["function"], place(leak["stack"])
        assert found == (kind, nbytes, function, line(source, mark)), self.text
        assert [place(each["stack"]) for each in leak["related"]] == [line(source, name) for name in after]

    def assert_warning(self, source, mark, kind):
        assert (self.status, self.leaks, self.errors, len(self.warnings)) == (0, [], [], 1), self.text
        (warning,) = self.warnings
        assert (warning["kind"], place(warning["stack"])) == (kind, line(source, mark)), self.text

    def assert_misuse(self, source, mark, kind):
        """The one finding is an error."""
        assert (self.status, self.leaks, self.warnings) == (23, [], []), self.text
        found = [(error["kind"], place(error["stack"])) for error in self.errors]
        assert found == [(kind, line(source, mark))], self.text

    def assert_error(self, source, mark):
        """The one error is that of the case `mark`, and names the lines that led up to it."""
        kind, earlier = _ERRORS[mark]
        if source == "mpi.c":
            kind = "mismatched-free" if mark == "freed" else "invalid-free"
        assert self.status != 0 and len(self.errors) == 1, self.text
        (error,) = self.errors
        assert (error["kind"], place(error["stack"])) == (kind, line(source, mark)), self.text
        related = [place(each["stack"]) for each in error["related"] if each["stack"]]
        assert related == [line(source, name) for name in earlier], self.text


_ERRORS = {
    "unknown": ("invalid-release", []),
    "twice": ("invalid-release", ["released", "made"]),
    **dict.fromkeys(("unmapped", "freed", "reallocated"), ("unmapped-while-held", ["made"])),
}
