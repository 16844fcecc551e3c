"""What an ofi device shares with the endpoints that are open on it.

The provider must let go of a region before it is deregistered, and of a domain before it is closed. So the domain
lists its engines, and the device stops those that are in the way first.
"""

import contextlib
from ctypes import c_void_p
from typing import Protocol

from btl._core.descriptor import lost_error
from btl._core.errors import closed_error
from btl._core.regions import Key
from btl._transports.common.fabric import FabricState


class DomainUser(Protocol):
    """What the device needs from an `Engine`."""

    def uses(self, key: Key) -> bool: ...

    def withdraw(self, key: Key) -> None: ...

    def stop(self) -> None: ...

    def forget(self) -> None: ...


class Domain(FabricState):
    def __init__(self, transport: str, name: str, adopted_domain: int, adopted_fabric: int) -> None:
        super().__init__(transport, name)
        self.fid_domain, self.fid_fabric = c_void_p(adopted_domain), c_void_p(adopted_fabric)
        self.info = 0  # The device's own copy of the `fi_info *`, or 0 if a domain was adopted without one.
        self.provider = ""
        self.is_local = False  # Whether peers share memory with us, and so do the copying themselves.
        self.is_closing = False
        self.revoking: set[Key] = set()  # The keys whose deregister has begun.
        self.engines: list[DomainUser] = []

    @property
    def core_provider(self) -> str:
        """The provider's name without its layers: "tcp" for "tcp;ofi_rxm"."""
        return self.provider.partition(";")[0]

    def is_live(self, key: Key) -> bool:
        """Whether a new transfer may use the key."""
        return key not in self.revoking and key in self.regions

    def add_engine(self, engine: DomainUser) -> None:
        with self.lock:
            if self.is_closing or self.is_closed:
                raise closed_error(self.full_name)
            if self.is_lost:
                raise lost_error(self.full_name)
            self.engines.append(engine)

    def remove_engine(self, engine: DomainUser) -> None:
        with contextlib.suppress(ValueError):  # An engine may be stopped more than once.
            self.engines.remove(engine)
