"""Fails if a file of the watcher's C uses a layer above its own. `make lint` runs it.

The build compiles all files as one, which would let any of them reach anything. So each is compiled alone here, and
its includes and the symbols that it needs are compared with the order of the layers.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from leakcheck._watcher.build import SOURCES
from leakcheck._watcher.protocol import c_declarations

LAYERS = ("base", "process", "ledger", "holdings", "memory", "calls", "interfaces")  # Lowest first.


def symbols(root: Path, file: Path) -> tuple[set[str], set[str]]:
    """Returns the symbols that a file defines for our other files, and those that it needs."""
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "file.o")
        flags = "-std=gnu11", "-fvisibility=hidden", "-Werror=implicit-function-declaration", f"-I{root}"
        command = [*shlex.split(os.environ.get("CC") or "cc"), *flags, "-c", "-xc", "-", "-o", str(output)]
        if subprocess.run(command, input=f'{c_declarations()}#include "{file}"\n', text=True).returncode:
            sys.exit(f"{file} does not compile with only its own layer's header.")
        table = subprocess.check_output(["readelf", "--syms", "--wide", output], text=True)
    # The exported ones stand in front of libc's, so a call to `close` or `free` is no use of our layer.
    rows = re.findall(r"GLOBAL +HIDDEN .*?(\w+) (\w+)$", table, re.M)
    return {name for at, name in rows if at != "UND"}, {name for at, name in rows if at == "UND"}


def faults(root: Path) -> Iterator[str]:
    files = [path.relative_to(root) for path in sorted(root.rglob("[!.]*.[ch]"))]
    if strays := [file for file in files if file.parts[0] not in LAYERS]:
        yield from (f"{file} is in none of the layers" for file in strays)
        return
    tables = {file: symbols(root, file) for file in files if file.suffix == ".c"}
    homes = {name: file for file, (defined, _) in tables.items() for name in defined}
    for file in files:
        uses = {name: Path(name) for name in re.findall(r'#\s*include "(.*)"', (root / file).read_text())}
        uses |= {name: homes[name] for name in (tables[file][1] if file in tables else ()) if name in homes}
        allowed = LAYERS[: LAYERS.index(file.parts[0]) + 1]
        for name, home in sorted(uses.items()):
            if home.parts[0] not in allowed:
                yield f"{file} uses {name}, but {home.parts[0]} is not below {file.parts[0]}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1] if sys.argv[1:] else SOURCES).resolve())) or 0)
