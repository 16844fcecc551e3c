"""Writes a journal and a record table by hand, as a native library would."""

import json
import os
import struct
from pathlib import Path

import leakcheck

leakcheck.track(1, 1, "from Python")
stem = f"{os.environ['LEAKCHECK_RUN']}/{os.getpid()}-native"
header = b"LEAKBOOK" + struct.pack("14q", 1, os.getpid(), 2, 0, 0, 0, 0, 2, 0, 1, 0, 64, 64, 64)
record = struct.pack("5q2i2q", 2 | (1 << 10), 4096, 64, 1, 0, 1, 0, 0, 0)
Path(f"{stem}.0.book").write_bytes(header.ljust(4096 + 64, b"\0") + record)
started = int(Path("/proc/self/stat").read_text().split()[21])
entries = [
    ["process", os.getpid(), started, 0, "host", None, ["app"]],
    ["book", os.path.basename(stem) + ".0.book"],
    ["site", 1, [["ibv_reg_mr", "", 0, "/lib/libibverbs.so", 0xBEEF]]],
    ["name", 1, "verbs"],
]
Path(f"{stem}.journal").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
