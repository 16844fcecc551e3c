"""What the native watcher costs, beside valgrind: CPU time in each program's loop, over the plain run's.

One run of a program can be faster or slower throughout than the next, by where its pages and ranks happen to lie,
so the best of several runs would compare two strokes of luck. Each figure is a median over pairs of neighbouring
runs instead, and the control is the same figure for a second plain run.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

PAIRS = 21
SOURCE = Path(__file__).with_suffix(".c")
LEAKCHECK = [sys.executable, "-m", "leakcheck", "-q"]
VALGRIND = ["valgrind", "-q", "--log-file=/dev/null"]
MPIRUN = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "2"]
ONE_HOST = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,vader", "OMPI_MCA_oob_tcp_if_include": "lo"}


def seconds(*command):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | ONE_HOST)
    if result.returncode:
        sys.exit(result.stderr)
    return float(result.stdout)


def row(title, target, launcher, program, rounds, *arguments):
    plain = [*launcher, program, str(rounds), *arguments]
    turns = [(seconds(*LEAKCHECK, *plain), seconds(*plain), seconds(*plain)) for _ in range(PAIRS)]
    ours = median(watched / base for watched, base, _ in turns)
    control = median(again / base for _, base, again in turns)
    under_valgrind = seconds(*launcher, *VALGRIND, program, str(rounds // 10), *arguments)
    theirs = under_valgrind / median(base for _, base, _ in turns)
    verdict = f"<= {target} {'ok' if ours <= target else 'MISSED'}" if target else ""
    print(f"| {title:<46} | {ours:>9.2f} | {control:>7.2f} | {theirs:>8.1f} | {verdict:<13} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        heap, job = Path(folder, "heap"), Path(folder, "job")
        subprocess.run(["cc", "-O2", SOURCE, "-o", heap], check=True)
        subprocess.run(["mpicc.openmpi", "-O2", "-DWITH_MPI", SOURCE, "-o", job], check=True)
        print(f"| {'Program':<46} | leakcheck | Control | valgrind | Target        |")
        print(f"|{'-' * 48}|----------:|--------:|---------:|---------------|")
        row("malloc and free, with nothing registered", 1.1, [], heap, 50, "plain")
        row("malloc and free, among eight locked buffers", 1.1, [], heap, 50, "held")
        row("malloc and free, among eight locked keys", 1.1, [], heap, 50, "keys")
        row("MPI ping-pong, 1 KiB through shared memory", 1.1, MPIRUN, job, 200, "blocking")
        row("The same with nonblocking calls", 1.15, MPIRUN, job, 200, "nonblocking")
        row("malloc and free, among eight pending receives", None, MPIRUN, job, 50, "pending")
        row("Nothing but making and freeing a datatype", None, MPIRUN, job, 200, "types")
        row("Nothing but syscall(SYS_getppid) and close", 1.1, [], heap, 50, "syscall")
        for name, library in ("jemalloc", "libjemalloc.so.2"), ("tcmalloc", "libtcmalloc_minimal.so.4"):
            linked = Path(folder, name)
            build = ["cc", "-O2", SOURCE, "-o", linked, f"-l:{library}"]
            subprocess.run(build, check=True)
            row(f"{name}, with nothing registered", 1.1, [], linked, 50, "plain")
            row(f"{name}, among eight locked buffers", 1.1, [], linked, 50, "held")
            subprocess.run([*build, "-DWITH_DELETE"], check=True)
            row(f"{name}, the same with new and delete", 1.1, [], linked, 50, "held")
        row("Nothing but mlock and munlock of one page", None, [], heap, 50, "mlock")
