"""Finding transports by name, and reading a selection such as "a,b" or "^a,b".

A name means a shipped transport, a native library, or an entry point of an installed package. The first two live
in higher layers, so btl/__init__.py hands them to `set_sources`.
"""

import importlib
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from btl._core.contract import Component, check_component_name
from btl._core.errors import UnavailableError, did_you_mean
from btl._core.fork import in_each_child
from btl._core.snapshots import items_of

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "btl.components"

Selection = str | os.PathLike[str] | Component | Iterable[str | os.PathLike[str] | Component]

_shipped: Mapping[str, str]
_by_name_only: Iterable[str]  # "^" leaves these out.
_library_loader: str

# The components that `find` has made, by name or by a library's real path. Runtimes count a component's users
# by object, so each must be made only once.
_shared: dict[str, Component] = {}
in_each_child.append(_shared.clear)


def set_sources(shipped: Mapping[str, str], by_name_only: Iterable[str], library_loader: str) -> None:
    """`shipped` maps each name to "module:class". `library_loader` names what makes a component from a path."""
    global _shipped, _by_name_only, _library_loader
    _shipped, _by_name_only, _library_loader = shipped, by_name_only, library_loader


def imported(place: str) -> Any:
    """Import what "module:name" stands for."""
    module, name = place.split(":")
    return getattr(importlib.import_module(module), name)


def on_demand(package: str, modules: Mapping[str, str], name: str) -> Any:
    """The body of a `__getattr__` that imports each name at first use. `modules` says where in btl each one is."""
    if name not in modules:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return imported(f"btl.{modules[name]}:{name}")


def _entry_points() -> "dict[str, EntryPoint]":
    from importlib.metadata import entry_points

    return {entry.name: entry for entry in entry_points(group=ENTRY_POINT_GROUP)}


def names() -> list[str]:
    """List the names of the shipped transports, best first, and then of the installed ones. Nothing is loaded."""
    return [*_shipped, *sorted(_entry_points().keys() - _shipped.keys())]


def _unknown(name: str) -> UnavailableError:
    known = names()
    return UnavailableError(
        f"there is no transport named {name!r}.{did_you_mean(name, known)} "
        f"The known ones are {', '.join(known)}; give a native one as a path that ends in .so."
    )


def _load_entry_point(entry: "EntryPoint") -> Component:
    origin = f"transport {entry.name!r} (entry point {entry.value})"
    try:
        target = entry.load()
        component = target() if callable(target) and not isinstance(target, Component) else target
    except Exception as error:
        raise UnavailableError(
            f"{origin} failed to load: {type(error).__name__}: {error}. Repair or uninstall its package."
        ) from error
    if not isinstance(component, Component):
        raise UnavailableError(f"{origin} gave a {type(component).__name__}, not a btl.Component")
    if not hasattr(component, "name"):
        component.name = entry.name
    if component.name != entry.name:
        raise UnavailableError(f"{origin} calls itself {component.name!r}; the two names must be the same")
    return component


def make(name: str) -> Component:
    """Make a component that is not shared through `find`. Only an entry point can give the same one twice."""
    if name in _shipped or _is_library(name):
        component: Component = (
            imported(_shipped[name])() if name in _shipped else imported(_library_loader)(name)
        )
        return component
    if entry := _entry_points().get(name):
        return _load_entry_point(entry)
    raise _unknown(name)


def find(name: str) -> Component:
    """Return this process's one component of that name, or of the library at that path, without opening it.

    Raises `UnavailableError` if there is none.
    """
    if not isinstance(name, str):
        raise TypeError(f"a transport's name is a string, not {name!r}")
    identity = os.path.realpath(name) if _is_library(name) and "/" in name else name
    if identity not in _shared:
        _shared.setdefault(identity, make(name))
    return _shared[identity]


def private_copy(component: Component) -> Component:
    """Replace a component that `find` shares with a new one, which can be closed without disturbing its users."""
    return next((make(name) for name, shared in items_of(_shared) if shared is component), component)


def _is_library(name: str) -> bool:
    """Whether the name ends in ".so", or in ".so" and a version such as ".1.2"."""
    stem, dot_so, version = name.rpartition(".so")
    return bool(stem and dot_so) and version[:1] in ("", ".") and not version.strip(".0123456789")


def is_optional(spec: Selection) -> bool:
    """Whether the selection means "all but", so that a transport which cannot open is passed over."""
    return isinstance(spec, str) and spec.lstrip().startswith("^")


def _split(text: str) -> list[str]:
    return [word for part in text.split(",") if (word := part.strip())]


def _refuse_caret(name: str) -> None:
    if name.startswith("^"):
        raise ValueError(
            f"cannot select {name!r} here: '^' goes once, at the start of a string, and excludes every name "
            "after it. Write 'a,b' for only those transports, or '^a,b' for all but those."
        )


def _all_but(excluded: list[str]) -> list[Component]:
    known = names()
    for name in excluded:
        _refuse_caret(name)
        if name not in known:
            raise _unknown(name)
    components = []
    for name in known:
        if name not in excluded and name not in _by_name_only:
            try:
                components.append(find(name))
            except UnavailableError:
                continue  # One broken package must not stop programs that never asked for it.
    return components


def _resolve(entry: object) -> Component:
    if isinstance(entry, Component):
        return entry
    if isinstance(entry, os.PathLike):
        return find(os.path.abspath(entry))
    if isinstance(entry, str):
        _refuse_caret(entry.strip())
        return find(entry.strip())
    raise TypeError(f"a transport is a name, a path to a .so or a btl.Component object, not {entry!r}")


def select(spec: Selection) -> list[Component]:
    """Return the components that `spec` selects, without opening them.

    It is `"a,b"` for those transports, `"^a,b"` for all but those, or a list of names, paths and components.
    """
    entries: Iterable[object]
    if isinstance(spec, str):
        if is_optional(spec):
            return _all_but(_split(spec.lstrip()[1:]))
        entries = _split(spec)
    else:
        entries = spec if isinstance(spec, Iterable) and not isinstance(spec, bytes) else [spec]
    chosen: dict[str, Component] = {}
    for component in map(_resolve, entries):
        name = check_component_name(getattr(component, "name", None))
        if name in chosen:
            raise ValueError(f"transport {name!r} is selected twice; each needs a name of its own")
        chosen[name] = component
    return list(chosen.values())
