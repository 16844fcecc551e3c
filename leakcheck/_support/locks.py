"""The re-entrant lock that leakcheck uses wherever the program's own threads take one.

CPython 3.14 can raise KeyboardInterrupt after `with lock:` has taken a C lock and before the block is entered
(python/cpython#148874). The lock then stays held, and the next thread that wants it hangs, and exit with it.
"""

import _thread
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info < (3, 14):
    RLock = _thread.RLock
else:

    class RLock(_thread.RLock):
        """Takes the lock through an operator, after which Python does not look for signals as it does after a call."""

        __slots__ = ()
        __pos__ = _thread.RLock.acquire

        def __enter__(self):
            return +self
