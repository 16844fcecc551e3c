"""Calling C so that Ctrl-C cannot lose what it returned."""

from collections.abc import Callable
from itertools import starmap
from typing import Any


def call_into(result: list[Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """Returns `function(*arguments)`, and also puts it in the empty list `result`.

    A signal that arrives during a slow C call is raised as the call returns, before its value is stored. Here
    one C call does both, so that a handler can tell from `result` what there is to undo.
    """
    result.extend(starmap(function, (arguments,)))
    if not result:
        raise RuntimeError(f"{function!r} raised StopIteration")
    return result[0]
