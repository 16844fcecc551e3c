"""Runs the benchmarks, or those that are named, each in a process of its own. Use a quiet machine."""

import subprocess
import sys
from pathlib import Path

from measuring import heading

ROWS = [
    "against_ucx",
    "from_python",
    "allocating",
    "nixl_throughput",
    "hooks",
    "start_up",
    "tracking",
    "checks",
    "heap",
    "uring_transfers",
]
TABLES = ["fabric_transfers", "leak_report", "scenarios", "native_watcher"]

if __name__ == "__main__":
    heading()
    failed = []
    for name in sys.argv[1:] or ROWS + TABLES:
        if name not in ROWS:
            print(f"\n{name}", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
            failed.append(name)
    sys.exit(f"could not run: {', '.join(failed)}" if failed else 0)
