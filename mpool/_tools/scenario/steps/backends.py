"""The real transports that stand behind a scenario's simulated ones, and pin its memory."""

import os
from importlib.metadata import entry_points

import btl
from btl._spi import BY_NAME_ONLY, DEFAULTS, make
from mpool._tools.common.python_transport import import_transport, refuse_python_file
from mpool._tools.scenario.parse.language import Step
from mpool._tools.scenario.parse.transports import IMPLIED
from mpool._tools.scenario.parse.values import transport_names
from mpool._transport.failures import describe

NO_BACKEND = "none"


def is_library(name: str) -> bool:
    """Whether a `backend=` option is the path of a library, and not the name of a transport."""
    return "/" in name or name.endswith(".so")


def is_python(name: str) -> bool:
    """Whether a backend is given as `module:object`, or by mistake as the module's file."""
    return not is_library(name) and (":" in name or name.endswith(".py"))


def is_users_own(name: str) -> bool:
    """Whether a backend is a library, a Python object or an installed plugin, and not one that btl ships."""
    return is_library(name) or is_python(name) or name in entry_points(group="btl.components").names


def _make(name: str) -> btl.Component:
    refuse_python_file(name)
    if not is_python(name):
        return make(name)
    try:
        return import_transport(name)
    except Exception as error:
        raise btl.UnavailableError(f"cannot use {name} as a transport: {describe(error)}") from None


def try_out(name: str) -> btl.Device | None:
    """Opens a transport and closes it again. Returns its first device, for its traits."""
    component = _make(name)
    devices = list(component.open())
    for device in devices:
        device.close()
    component.close()
    component.unload()
    return devices[0] if devices else None


def choose_backend(name: str) -> str:
    """`auto` is the first default transport that opens. Raises `UnavailableError` for one that does not."""
    if name == NO_BACKEND:
        return name
    reasons = []
    for candidate in DEFAULTS if name == "auto" else (name,):
        try:
            try_out(candidate)
            return candidate
        except btl.UnavailableError as error:
            reasons.append(str(error))
    raise btl.UnavailableError(" ".join(reasons))


def name_of_backend(step: Step, default: str) -> str:
    """Returns what stands behind a `transport` step, where `default` is the command's `--backend`."""
    name: str | None = step.options.get("backend")
    if name is not None:
        return name
    if "devices" in step.options or step is IMPLIED:
        return default
    # Stored files use "cuda" as the name of a simulated transport, so the real one needs `backend=cuda`.
    own: str = step.arguments[0]
    return own if own in transport_names() and own not in BY_NAME_ONLY else default


def backend_of(step: Step, default: str, folder: str) -> btl.Component | None:
    """Makes the real transport behind a `transport` step. A library's path is relative to the file's `folder`."""
    name = name_of_backend(step, default)
    refuse_python_file(name)
    if "backend" in step.options and is_library(name):
        return btl.from_library(os.path.join(folder, name), options=step.options.get("options", ""))
    return None if name == NO_BACKEND else _make(choose_backend(name) if name == "auto" else name)
