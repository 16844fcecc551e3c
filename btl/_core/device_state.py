"""What btl's own devices share with the rest of the package.

Programs receive devices, so every attribute of a device that has no underscore is a promise to them. What a
component or an endpoint must know about a device therefore lives in a separate object, which programs never see.
"""

from btl._core.errors import closed_error


class DeviceState:
    """`full_name` is "transport:device", as error messages show it."""

    def __init__(self, full_name: str) -> None:
        self.full_name = full_name
        self.is_closed = False

    def check_open(self) -> None:
        if self.is_closed:
            raise closed_error(self.full_name)
