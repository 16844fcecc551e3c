"""How long a million leaked blocks from ten sites take to report, under the `leakcheck` command.

"Whole run" includes start-up and allocation, and its ratio is to the first row, which frees everything.
"Reporting" is the part after the program's last line.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SITES, BLOCKS_PER_SITE = 10, 100_000
STAMP = "print(time.monotonic(), flush=True)"
ENDINGS = {
    "freed": ("keep", f"for block in kept: block.free()\n{STAMP}"),
    "lost": ("id", STAMP),
    "reachable": ("keep", STAMP),
    "killed": ("id", f"{STAMP}\nos._exit(0)"),
}


def program(use: str, ending: str) -> str:
    start = "import os, time, mpool\nrt = mpool.Runtime()\nkept = []\nkeep = kept.append\n"
    sites = f"for _ in range({BLOCKS_PER_SITE}): {use}(rt.alloc(64))\n" * SITES
    return start + sites + ending


def measure(folder: Path, source: str) -> tuple[float, float, list[dict[str, int]]]:
    script, report = folder / "program.py", folder / "report.json"
    script.write_text(source)
    started = time.monotonic()
    command = [sys.executable, "-m", "leakcheck", "--error-exitcode=0", f"--json-file={report}", script]
    last_line = float(subprocess.run(command, check=True, capture_output=True).stdout or 0)
    ended = time.monotonic()
    return ended - started, ended - last_line, json.loads(report.read_text())["leaks"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure(folder, "import mpool; mpool.Runtime()")  # Compiles the kernels, if that is still to do.
        baseline = None
        print(f"{'blocks are':12}{'records':>8}{'blocks':>11}{'reporting':>11}{'whole run':>11}{'ratio':>7}")
        for fate, parts in ENDINGS.items():
            runs = [measure(folder, program(*parts)) for _ in range(3)]
            seconds, reporting, leaks = min(runs, key=lambda run: run[0])
            baseline = baseline or seconds
            blocks = sum(leak["blocks"] for leak in leaks)
            print(
                f"{fate:12}{len(leaks):8}{blocks:11,}{reporting:9.2f} s{seconds:9.2f} s{seconds / baseline:7.1f}"
            )


if __name__ == "__main__":
    main()
