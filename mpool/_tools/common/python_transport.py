"""A transport that is written in Python, and that a command or a scenario names as `module:object`."""

import importlib
import os
import sys
from typing import Any

import btl


def refuse_python_file(target: str) -> None:
    if target.partition(":")[0].endswith(".py"):
        raise btl.UnavailableError("write module:object, as in mine:Transport for a class in ./mine.py")


def import_transport(target: str) -> btl.Component:
    """Looks for the module in the current folder first. Call it in a child, since importing runs its code."""
    module, _, attributes = target.partition(":")
    sys.path.insert(0, os.getcwd())
    found: Any = importlib.import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    component = found() if callable(found) and not isinstance(found, btl.Component) else found
    if not isinstance(component, btl.Component):
        raise TypeError(
            f"it is a {type(component).__name__}, not a btl.Component or a function that returns one"
        )
    return component
