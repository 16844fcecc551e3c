"""Three threads check that an uncached region is deregistered by the time its release returns."""

import sys
import threading

import btl
import mpool
from memory import FAKE

sys.setswitchinterval(1e-5)
live, late = set(), []
component = btl.from_functions("t", lambda request: live.add(request) or request, live.remove)


def work(pool, address):
    for _ in range(3000):
        with pool.register_range(address, 1) as registration:
            key = registration.key
        late.extend({key} & live.copy())


with mpool.Runtime([component], cache="off") as runtime:
    threads = [threading.Thread(target=work, args=[runtime.pool(), FAKE * n]) for n in (1, 2, 3)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
assert not late and not live
