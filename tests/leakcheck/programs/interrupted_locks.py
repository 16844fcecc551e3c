"""Raises from a signal handler while locks are being taken, and fails if one is left held."""

import signal
import time

import leakcheck
from leakcheck._api import process_ledger, tracking

ledger, tracker = process_ledger.current(), tracking._tracker()
locks = [ledger.lock, tracker._lock, ledger.names._passing_lock, ledger.tables[0]._growing]
is_armed = False


def interrupt(*_):
    global is_armed
    if is_armed:
        is_armed = False
        raise KeyboardInterrupt


signal.signal(signal.SIGALRM, interrupt)
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
deadline = time.monotonic() + 0.5
while time.monotonic() < deadline:
    try:
        is_armed = True
        while is_armed:
            for lock in locks:
                with lock:
                    pass
    except KeyboardInterrupt:
        assert not any(lock._is_owned() for lock in locks)
signal.setitimer(signal.ITIMER_REAL, 0)
assert leakcheck.snapshot().ok
