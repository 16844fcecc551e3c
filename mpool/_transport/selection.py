"""Which transports a runtime opens, and which of their devices get a pool."""

from collections.abc import Callable
from typing import Any

import btl
from btl._spi import DEFAULTS, Selection, is_optional


class Plan:
    """A selection of transports and the hints that their devices must meet, with the reasons for each refusal."""

    def __init__(self, transports: Selection | None, hints: Any) -> None:
        self.hints = None
        self._is_default = transports is None and hints is None
        if hints is not None:
            from btl._spi import as_hints

            self.hints = as_hints(hints)
            transports = "^" if transports is None else transports
        self._is_optional = transports is None or is_optional(transports)
        self._components = None if transports is None else btl.select(transports)
        self._reasons: list[str] = []

    def accepts(self, component: btl.Component, device: btl.Device) -> bool:
        if self.hints is None:
            return True
        from btl._spi import device_rejections

        rejections = device_rejections(self.hints, component, device)
        self._reasons += [f"{component.name}:{device.name}: {reason}" for reason in rejections]
        return not rejections

    def _may_match(self, component: btl.Component) -> bool:
        if self.hints is None:
            return True
        from btl._spi import component_rejections

        rejections = component_rejections(self.hints, component)
        self._reasons += [f"{component.name}: {reason}" for reason in rejections]
        return not rejections

    def open_each(self, attach: Callable[[btl.Component, "Plan"], bool]) -> None:
        """`attach` opens a component, and says whether it got a pool."""
        found = False
        for component in map(btl.find, DEFAULTS) if self._components is None else self._components:
            try:
                found |= self._may_match(component) and attach(component, self)
            except btl.UnavailableError as error:
                if not self._is_optional:
                    raise
                self._reasons.append(f"{component.name}: {error}")
            if found and self._is_default:
                return
        if not found and (self._is_default or self.hints is not None):
            what = "is available" if self._is_default else "matches the hints"
            raise btl.UnavailableError("\n  ".join([f"no transport {what}:", *self._reasons]))
