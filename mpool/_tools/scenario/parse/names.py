"""A table of variables that stays bounded, however many a long file makes and ends."""

from collections import OrderedDict
from typing import Generic, TypeVar

Value = TypeVar("Value")

# A variable is remembered after its end so that it can be misused, until this many others have ended.
MAX_ENDED = 10_000


class Names(Generic[Value]):
    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self._ended: OrderedDict[str, None] = OrderedDict()

    def define(self, name: str, value: Value) -> None:
        self._ended.pop(name, None)
        self.values[name] = value

    def revive(self, name: str) -> None:
        self._ended.pop(name, None)

    def end(self, name: str) -> str | None:
        """Returns the name that is forgotten to make room, if any."""
        self._ended[name] = None
        if len(self._ended) <= MAX_ENDED:
            return None
        forgotten = self._ended.popitem(last=False)[0]
        self.values.pop(forgotten, None)
        return forgotten
