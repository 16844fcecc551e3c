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


def mpi_launcher_and_program(flavour, source="mpi.c"):
    if flavour == "openmpi":
        flags = run([need_program("mpicc.openmpi"), "--showme"]).stdout.split()[1:]
        return need_program("mpirun.openmpi"), built(source, *flags)
    if not MPICH.exists():
        pytest.skip(f"the mpich wheel is not installed: pip install --prefix {MPICH} mpich")
    library = ("-DMPI_ABI", f"{MPICH}/lib/libmpi_abi.so") if flavour == "abi" else (f"{MPICH}/lib/libmpi.so",)
    return MPICH / "bin" / "mpiexec.gforker", built(
        source, f"-I{MPICH}/include", *library, f"-Wl,-rpath,{MPICH}/lib"
    )


def mpi4py_launcher_and_environment(flavour):
    pytest.importorskip("mpi4py")
    if flavour == "openmpi":
        return need_program("mpirun.openmpi"), {}
    env = {"MPI4PY_LIBMPI": str(MPICH / "lib" / "libmpi.so.12")}
    env["PYTHONIOENCODING"] = "ascii:replace"  # This launcher stops reading at a byte above ASCII.
    return need_program(str(MPICH / "bin" / "mpiexec.gforker")), env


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
