"""The simulated transports that a scenario declares, and the real ones behind them."""

import os

import btl
from btl._spi import DEFAULTS, make
from mpool._tools.scenario.language import Step, as_keywords
from mpool._tools.scenario.source import Mistake

NO_BACKEND = "none"
_ONE_DEVICE = {"0": 1}
# What a file that declares no transport gets.
IMPLIED = Step(0, "transport", ("sim",), {})


def layout_of(step: Step) -> dict[str, int]:
    layout: dict[str, int] = step.options.get("devices", _ONE_DEVICE)
    return layout


def declare(step: Step, backend: btl.Component | None = None) -> btl.Simulated:
    traits = as_keywords(step)
    if backend is not None and backend.name != step.arguments[0]:
        # With a backend's own, helper threads would reorder the calls.
        traits.setdefault("threading", "caller")
    capacity = step.options.get("capacity")
    try:
        return btl.Simulated(
            step.arguments[0],
            layout_of(step),
            backend=backend,
            capacity_bytes=capacity,
            max_calls=0,
            **traits,
        )
    except ValueError as error:
        raise Mistake(str(error).removeprefix("device '0': ")) from None


def try_out(name: str) -> btl.Device | None:
    """Opens a transport and closes it again. Returns its first device, for its traits."""
    component = make(name)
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


def backend_of(step: Step, default: str, folder: str) -> btl.Component | None:
    """A path in the file is relative to the file's `folder`."""
    name = step.options.get("backend")
    if name is None:
        is_real = "devices" not in step.options and step is not IMPLIED and step.arguments[0] in btl.names()
        name = step.arguments[0] if is_real else default
    elif "/" in name or name.endswith(".so"):
        return btl.from_library(os.path.join(folder, name), options=step.options.get("options", ""))
    name = name.lower() if name.lower() in (NO_BACKEND, "auto", *DEFAULTS) else name
    return None if name == NO_BACKEND else make(choose_backend(name) if name == "auto" else name)
