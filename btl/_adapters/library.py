"""The public functions for native transports. The work is in native.py, so that `import btl` needs no ctypes."""

import os

from btl._core.contract import Component


def from_library(path: str | os.PathLike[str], *, options: str = "") -> Component:
    """Load a transport that was written against btl.h. `options` goes to its `open`.

    The library is mapped now only to read its name, and then again from `open()` until `unload()`.
    """
    from btl._adapters.native import load_component

    return load_component(path, options)


def get_include() -> str:
    """Return the folder that holds btl.h."""
    return os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
