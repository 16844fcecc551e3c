"""The simulated transports that a scenario declares."""

import btl
from btl._spi import keep_idle_for_owners
from mpool._tools.scenario.parse.language import Step, as_keywords
from mpool._tools.scenario.parse.source import Mistake

_ONE_DEVICE = {"0": 1}
# What a file that declares no transport gets.
IMPLIED = Step(0, "transport", ("sim",), {})


def layout_of(step: Step) -> dict[str, int]:
    layout: dict[str, int] = step.options.get("devices", _ONE_DEVICE)
    return layout


def declare(step: Step, backend: btl.Component | None = None) -> btl.Simulated:
    name, traits, capacity = step.arguments[0], as_keywords(step), step.options.get("capacity")
    if backend is not None and backend.name != name:
        # With a backend's own, helper threads would reorder the calls.
        traits.setdefault("threading", "caller")
    try:
        transport = btl.Simulated(
            name, layout_of(step), backend=backend, capacity_bytes=capacity, max_calls=0, **traits
        )
    except ValueError as error:
        raise Mistake(str(error).removeprefix("device '0': ")) from None
    if step.options.get("idle-for-owners"):
        keep_idle_for_owners(transport)
    return transport
