"""How fast scenarios are explored, and how a replay's time and memory grow with the file."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BUSY = Path(__file__).resolve().parent.parent / "scenarios/teardown/every-order.scn"


def measure(*words):
    """The command's output, its wall and CPU seconds, and the peak resident MiB of any of its processes."""
    started = time.monotonic()
    with subprocess.Popen(
        [sys.executable, "-m", "mpool", *words], stdout=subprocess.PIPE, text=True
    ) as command:
        output = command.stdout.read()
        _, status, usage = os.wait4(command.pid, 0)
    if status:
        sys.exit(output)
    return output, time.monotonic() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def write_steps(path, steps):
    """No line and no name comes twice, so that no cache of parsed lines helps."""
    with open(path, "w") as file:
        file.write("set quarantine_bytes 64KiB\nmap m 1MiB\n")
        for n in range(steps // 4):
            file.write(f"alloc a{n} 100\nregister h{n} m+{n % 250 * 4096} 4k\nrelease h{n}\nfree a{n}\n")


if __name__ == "__main__":
    measure("replay", BUSY)  # The first run may write bytecode.
    output, wall, cpu, _ = measure("explore", BUSY)
    distinct = int(re.search(r"([\d,]+) distinct", output)[1].replace(",", ""))
    print(f"{output}{wall:.1f} s on {len(os.sched_getaffinity(0))} cores, and {cpu:.1f} s of CPU time")
    print(f"{distinct * 60 / wall:,.0f} distinct runs a minute (target: at least 10,000)\n")
    print("|     Steps | CPU seconds | Microseconds a step | Peak MiB |")
    print("|----------:|------------:|--------------------:|---------:|")
    with tempfile.TemporaryDirectory() as folder:
        for steps in (100_000, 300_000, 1_000_000):
            write_steps(path := Path(folder, "long.scn"), steps)
            _, _, cpu, peak = measure("replay", path)
            print(f"| {steps:>9,} | {cpu:>11.1f} | {cpu / steps * 1e6:>19.0f} | {peak:>8.1f} |", flush=True)
