"""One rank of a job that starts with an empty cache."""

import sys
import time

from leakcheck._spi import CodeCache


def build():
    print("built", flush=True)
    time.sleep(0.5)
    return b"code"


cache = CodeCache("code.bin", [sys.argv[1]], build)
assert cache.path() if sys.argv[2] == "path" else cache.contents(print) == b"code"
