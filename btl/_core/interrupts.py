"""Calling C so that Ctrl-C cannot lose what the call returned.

Python raises KeyboardInterrupt between two bytecodes. If Ctrl-C arrives during a slow C call, that is just after
the call returns and before its result is stored. In `key = register(...)` the memory is then pinned, but `key` is
never set, so not even a `finally` block can unpin it.

`call_into` makes the call and stores its result inside one C function, `list.extend`, where no bytecode runs. An
`except` or `finally` block then looks in the list to learn whether there is something to undo:

    returned = []
    try:
        return make_key(call_into(returned, register, address, nbytes))
    except BaseException:
        if returned:
            deregister(returned[0])
        raise

A C function that writes its result through a pointer, as UCX's and libfabric's do, needs none of this.
"""

from collections.abc import Callable
from itertools import starmap
from typing import Any


def call_into(result: list[Any], function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, and also put it in the empty list `result`."""
    result.extend(starmap(function, (arguments,)))
    if not result:  # `extend` takes a StopIteration from the function for the end of its input.
        raise RuntimeError(f"{function!r} raised StopIteration")
    return result[0]
