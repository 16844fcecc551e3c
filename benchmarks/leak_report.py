"""How long a million leaked blocks from ten sites take to report, under the `leakcheck` command.

Each row is a whole run: start-up, allocation, judgement and the report. The first frees everything, so the
ratio to it is what the leaks cost.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SITES, BLOCKS_PER_SITE = 10, 100_000
ENDINGS = {
    "freed": ("keep", "for block in kept: block.free()"),
    "lost": ("id", ""),
    "reachable": ("keep", ""),
    "killed": ("id", "os._exit(0)"),
}


def program(use: str, ending: str) -> str:
    start = "import os, mpool\nrt = mpool.Runtime()\nkept = []\nkeep = kept.append\n"
    return start + f"for _ in range({BLOCKS_PER_SITE}): {use}(rt.alloc(64))\n" * SITES + ending


def measure(folder: Path, source: str) -> tuple[float, list[dict[str, int]]]:
    script, report = folder / "program.py", folder / "report.json"
    script.write_text(source)
    started = time.perf_counter()
    command = [sys.executable, "-m", "leakcheck", "--error-exitcode=0", f"--json-file={report}", script]
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - started, json.loads(report.read_text())["leaks"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        measure(folder, "import mpool; mpool.Runtime()")  # Compiles the kernels, if that is still to do.
        baseline = None
        print(f"{'blocks are':12}{'records':>8}{'blocks':>11}{'seconds':>9}{'ratio':>7}")
        for fate, parts in ENDINGS.items():
            seconds, leaks = min((measure(folder, program(*parts)) for _ in range(3)), key=lambda run: run[0])
            baseline = baseline or seconds
            blocks = sum(leak["blocks"] for leak in leaks)
            print(f"{fate:12}{len(leaks):8}{blocks:11,}{seconds:9.2f}{seconds / baseline:7.1f}")


if __name__ == "__main__":
    main()
