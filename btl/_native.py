"""The way in for native transports. It is apart from `_library` so that `import btl` needs no ctypes."""

import os

from ._contract import Component


def from_library(path: str | os.PathLike[str], *, options: str = "") -> Component:
    """A transport written against btl.h. `options` goes to its `open`.

    The library is mapped now only to read its name, and then again from `open()` until `unload()`.
    """
    from ._library import load_component

    return load_component(path, options)


def get_include() -> str:
    """The folder that holds btl.h."""
    return os.path.dirname(os.path.abspath(__file__))
