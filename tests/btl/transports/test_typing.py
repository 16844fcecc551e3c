"""The services that the manual shows on `pool.device` pass a user's type check."""

import sys

from support import ROOT, run

PROGRAM = """
import mpool
pool = mpool.Runtime("ucx").pool()
packed: bytes = pool.device.pack(pool.register(b"x").key)
context: int = pool.device.context
wrong: str = pool.device.alignment
"""


def test_a_devices_services_pass_and_its_traits_keep_their_types(tmp_path):
    options = ["--follow-imports=silent", f"--cache-dir={ROOT / '.mypy_cache/calls'}"]
    result = run(
        [sys.executable, "-m", "mypy", *options, "-c", PROGRAM], cwd=tmp_path, env={"MYPYPATH": str(ROOT)}
    )
    assert [line.split(":")[1] for line in result.stdout.splitlines() if ": error:" in line] == ["6"], (
        result.stdout
    )
