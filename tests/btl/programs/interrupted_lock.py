"""Interrupts a loop of `with lock:` by real signals, and prints how many of them left the lock held."""

import signal

from btl._spi import RLock

signal.signal(signal.SIGALRM, signal.default_int_handler)


def take_until_interrupted(lock, seconds):
    signal.setitimer(signal.ITIMER_REAL, seconds)
    while True:
        with lock:
            pass


left_held = 0
for attempt in range(2000):
    lock = RLock()
    try:
        take_until_interrupted(lock, 20e-6 + attempt * 40e-9)
    except KeyboardInterrupt:
        left_held += lock._is_owned()
print(left_held)
