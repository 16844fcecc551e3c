"""Prints how much memory a runtime takes after mlockall."""

import resource

import btl
import mpool
from memory import libc
from support import status_bytes

resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))  # This bounds the harm if the test fails.
assert libc.mlockall(3) == 0
before = status_bytes("RssAnon")  # Linux also locks the files of the libraries that are loaded.
with mpool.Runtime([btl.from_functions("nic", id, id)]) as runtime, runtime.alloc(64):
    print(status_bytes("RssAnon") - before)
