"""What `after=` takes, as a function that says whether it is done."""

from collections.abc import Callable
from ctypes import c_void_p
from functools import partial
from typing import Any

from btl._spi import NOT_READY, Driver, driver_in_use

Condition = Callable[[], bool]

# The methods and properties by which the libraries say it: events of torch and Numba; torch's collectives; events of
# cuda.core; futures, and events of CuPy.
_NAMES = ("query", "is_completed", "is_done", "done")
_RAW_EVENTS = ("CUevent", "cudaEvent_t")  # Of NVIDIA's bindings, which are only handles.
_drivers: list[Driver] = []


def _driver() -> Driver | None:
    if not _drivers and (driver := driver_in_use()):
        _drivers.append(driver)
    return _drivers[0] if _drivers else None


def _answer(after: Any, name: str) -> bool:
    member = getattr(after, name)
    answer = member() if callable(member) else member
    if hasattr(answer, "__await__"):  # It would count as true.
        getattr(answer, "close", int)()
        raise TypeError("after= needs a function that answers at once. Pass a task or a future instead.")
    return bool(answer)


def _relaxed(driver: Driver, ask: Condition) -> bool:
    return bool(driver.call(0, [], ask))


def _is_event_done(driver: Driver, event: int) -> bool:
    if (status := driver.call(0, [], driver.cuEventQuery, c_void_p(event))) not in (0, NOT_READY):
        raise RuntimeError(f"cuEventQuery failed with {driver.name_of(status)}")
    return not status


def condition_of(after: Any) -> Condition:
    kind = type(after)
    if hasattr(kind, "uses_buffer"):  # A transfer that has timed out is done, and may still write.
        return lambda: not after.uses_buffer
    driver = _driver() if "event" in kind.__name__.lower() else None
    if driver and kind.__name__ in _RAW_EVENTS:
        return partial(_is_event_done, driver, int(after))
    names = [name for name in _NAMES if hasattr(kind, name) or name in getattr(after, "__dict__", ())]
    if names or callable(after):
        ask = partial(_answer, after, names[0] if names else "__call__")
        # Asking about an event spoils any thread's graph capture, except through `Driver.call`.
        return partial(_relaxed, driver, ask) if driver else ask
    raise TypeError(
        "after= takes a CUDA event, a future, a Transfer, or a function that returns whether it is done, "
        f"not {after!r:.80}"
    )


def pending(after: object) -> Condition | None:
    """None if it is done already. It is asked here first, so that a mistake raises before anything has changed."""
    is_done = condition_of(after)
    return None if is_done() else is_done
