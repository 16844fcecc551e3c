"""Probes every fabric and rejects each by name, and checks that none of their libraries was loaded."""

import contextlib
from pathlib import Path

import btl
import mpool

for offer in btl.query({"name": "mlock"}, rejected=True):
    print(offer.name, *offer.rejections)
for name in "ofi", "ucx", "verbs":
    with contextlib.suppress(btl.UnavailableError):
        btl.find(name).probe()
mpool.Runtime(hints={"name": "mlock"}).finalize()
maps = Path("/proc/self/maps").read_text()
assert not any(library in maps for library in ("libfabric", "libucp", "libibverbs"))
