"""What large runs cost under the `leakcheck` command. Name some of blocks, processes, suppressions, baseline, stacks.

blocks: a million leaked blocks from ten sites. "Whole run" includes start-up and allocation, and its ratio is to
the first row, which frees everything. "Reporting" is the part after the program's last line.

The others run at two sizes, one ten times the other, so a ratio of 10 is linear and 1 is constant.
"""

import json
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

SITES, BLOCKS_PER_SITE = 10, 100_000
STAMP = "print(time.monotonic(), flush=True)"
ENDINGS = {
    "freed": ("keep", f"for block in kept: block.free()\n{STAMP}"),
    "lost": ("id", STAMP),
    "reachable": ("keep", STAMP),
    "killed": ("id", f"{STAMP}\nos._exit(0)"),
}
TIMED_COMMAND = """
import sys, time
from leakcheck._command.main import main
started = time.process_time()
status = main()
print(time.process_time() - started)
sys.exit(status)
"""
FORKS = """
import os, leakcheck
for _ in range({count}):
    if not os.fork():
        leakcheck.track(1, 1, "x"); leakcheck.untrack(1); os._exit(0)
    os.wait()
print(sum(file.stat().st_blocks for file in os.scandir(os.environ["LEAKCHECK_RUN"])) // 2)
"""
LEAKS = """
import leakcheck
for number in range({count}):
    exec(f"def load_{{number}}(): leakcheck.track(number, 1, 'x')\\nload_{{number}}()")
print({count})
"""
WALKS = Path(__file__).with_name("many_stacks.py").read_text()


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


def blocks(folder: Path) -> None:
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


def own_cost(folder: Path, source: str, *options: str, count: int = 0) -> tuple[float, int]:
    """Returns the processor seconds of the command itself, and the number that the program printed."""
    (folder / "program.py").write_text(source)
    command = [sys.executable, "-c", TIMED_COMMAND, "-q", *options, folder / "program.py", str(count)]
    printed, seconds = subprocess.run(command, check=True, capture_output=True).stdout.split()
    return float(seconds), int(printed)


def compare(what: str, size: int, unit: str, cost: Callable[[int], tuple[float, int]]) -> None:
    (short, little), (long, much) = (min(cost(count) for _ in range(2)) for count in (size, 10 * size))
    print(
        f"{size:,} and {10 * size:,} {what}: the command takes {short:.2f} and {long:.2f} s ({long / short:.1f} times);"
        f" {little:,} and {much:,} {unit} ({much / little:.1f} times)"
    )


def processes(folder: Path) -> None:
    compare("processes", 400, "KiB of files", lambda count: own_cost(folder, FORKS.format(count=count)))


def suppressions(folder: Path) -> None:
    def cost(count: int) -> tuple[float, int]:
        entries = (f"{{\nknown\nLeakcheck:Leak\n...\nfun:*_{number}\n}}\n" for number in range(count))
        (folder / "a.supp").write_text("".join(entries))
        return own_cost(folder, LEAKS.format(count=count), f"--suppressions={folder / 'a.supp'}")

    compare("suppressions", 1000, "leaks that they match", cost)


def baseline(folder: Path) -> None:
    def cost(count: int) -> tuple[float, int]:
        own_cost(
            folder, LEAKS.format(count=count), "--error-exitcode=0", f"--json-file={folder / 'base.json'}"
        )
        # With a caller added, no finding matches exactly, which is the slowest case.
        moved = f"def main():\n    global leakcheck, number\n{textwrap.indent(LEAKS.format(count=count), '    ')}main()"
        return own_cost(folder, moved, f"--baseline={folder / 'base.json'}")

    compare("findings in a baseline", 500, "leaks that they match", cost)


def stacks(folder: Path) -> None:
    compare("stacks", 10_000, "KiB more resident", lambda count: own_cost(folder, WALKS, count=count))


def main() -> None:
    parts = {part.__name__: part for part in (blocks, processes, suppressions, baseline, stacks)}
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
