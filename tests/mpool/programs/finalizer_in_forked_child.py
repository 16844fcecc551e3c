"""Forks while another thread has a Holder, which the child finalizes as it drops that thread's state."""

import os
import threading
import warnings

from holder import Holder

import mpool
from memory import counting

warnings.simplefilter("ignore", DeprecationWarning)
local, ready, done = threading.local(), threading.Event(), threading.Event()


def hold():
    local.holder = Holder(runtime)
    local.holder.cycle = None
    ready.set(), done.wait()


with mpool.Runtime([counting()]) as runtime:
    thread = threading.Thread(target=hold)
    thread.start(), ready.wait()
    if os.fork() == 0:
        os._exit(0)
    assert os.wait()[1] == 0
    done.set(), thread.join()
