"""`btl.query`: opening each transport for a moment, to see what its devices offer."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._contract import Component, Device, check_traits, checked_devices, devices_in_use, take_close_callbacks
from ._discovery import Hints, as_hints, component_rejections, device_rejections, offered_by
from ._errors import UnavailableError
from ._registry import Selection, private_copy, select


class Offer(NamedTuple):
    """A device, named as its pool would be, or a transport that was rejected whole."""

    name: str
    active_ports: int
    supported: Mapping[str, Any]  # By hint.
    rejections: tuple[str, ...]


@contextlib.contextmanager
def _devices_of(component: Component) -> Iterator[Sequence[Device]]:
    if (in_use := devices_in_use(component)) is not None:
        yield in_use
        return
    component = private_copy(component)
    opened = component.open()
    with contextlib.ExitStack() as closing:
        closing.push(lambda failure, *_: None if failure else component.unload())
        closing.callback(component.close)
        devices = checked_devices(component, opened)
        for step in [device.close for device in devices] + take_close_callbacks(component)[::-1]:
            closing.callback(step)
        for device in devices:
            check_traits(device)
        yield devices


def _offers(hints: Hints, component: Component) -> list[Offer]:
    if not (rejections := component_rejections(hints, component)):
        try:
            with _devices_of(component) as devices:
                offers = [
                    Offer(
                        f"{component.name}:{device.name}",
                        device.active_ports,
                        offered_by(component, device),
                        tuple(device_rejections(hints, component, device)),
                    )
                    for device in devices
                ]
            if offers:
                return offers
            rejections = ["it has no device"]
        except UnavailableError as error:
            rejections = [str(error)]
    return [Offer(component.name, 0, {}, tuple(rejections))]


def query(
    hints: Hints | Mapping[str, Any] | None = None, *, transports: Selection = "^", rejected: bool = False
) -> list[Offer]:
    """The devices that match, best first. With `rejected`, the others too, each with its reasons."""
    wanted = as_hints({} if hints is None else hints)
    offers = [offer for component in select(transports) for offer in _offers(wanted, component)]
    return [offer for offer in offers if rejected or not offer.rejections]
