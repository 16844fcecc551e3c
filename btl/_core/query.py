"""`btl.query`: opening each transport for a moment, to see what its devices offer."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from btl._core.contract import Component, Device, checked_devices, devices_in_use, take_close_callbacks
from btl._core.discovery import Hints, as_hints, component_rejections, device_rejections, offered_by
from btl._core.errors import UnavailableError
from btl._core.registry import Selection, private_copy, select
from btl._core.traits import check_traits


class Offer(NamedTuple):
    """What `query` found: a device, named as its pool would be, or a transport that was rejected whole.

    `supported` is what the device offers, under the name of each hint. `rejections` are the reasons why it does not
    match, if any.
    """

    name: str
    active_ports: int
    supported: Mapping[str, Any]
    rejections: tuple[str, ...]


@contextlib.contextmanager
def _devices_of(component: Component) -> Iterator[Sequence[Device]]:
    """Open the component for the length of the block, unless someone already holds it open."""
    if (in_use := devices_in_use(component)) is not None:
        yield in_use
        return
    component = private_copy(component)
    opened = component.open()
    with contextlib.ExitStack() as closing:
        # The stack runs these in reverse: callbacks, devices, close, and unload only if none of them failed.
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
    """List the devices of `transports` that match `hints`, best first. With `rejected`, list the others too."""
    wanted = as_hints({} if hints is None else hints)
    offers = [offer for component in select(transports) for offer in _offers(wanted, component)]
    return [offer for offer in offers if rejected or not offer.rejections]
