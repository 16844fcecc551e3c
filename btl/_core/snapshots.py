"""Reading a dict that another thread, a finalizer or a weak reference's callback may change meanwhile."""

from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")
_GONE: Any = object()


def items_of(table: dict[_Key, _Value]) -> list[tuple[_Key, _Value]]:
    """Before Python 3.12, a garbage collection can start inside `table.copy()` or `list(table.items())`, and run code
    that changes the table. Listing its keys or its values makes no object, and so is safe."""
    return [(key, value) for key in list(table) if (value := table.get(key, _GONE)) is not _GONE]
