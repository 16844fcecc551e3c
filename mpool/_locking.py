"""Taking a lock with a time limit, such that no KeyboardInterrupt can leave it held."""

from _thread import RLock
from collections.abc import Callable


def run_locked(lock: RLock, timeout: float, work: Callable[[], object]) -> bool:
    """Runs `work` holding the lock, unless that takes longer than `timeout` to get. -1 waits for ever."""
    taken: list[bool] = []
    try:
        taken.extend(map(lock.acquire, [True], [timeout]))  # One C call both takes it and says so.
        if taken[0]:
            work()
        return taken[0]
    finally:
        if taken and taken[0]:
            lock.release()
