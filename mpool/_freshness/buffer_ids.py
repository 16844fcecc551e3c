"""CUDA's buffer ids, which tell one allocation of device memory from a later one at the same address."""

from typing import TYPE_CHECKING

from btl import _spi
from leakcheck._spi import Opaque
from mpool._state.fork import PerProcess

if TYPE_CHECKING:
    from btl._spi import Allocation, Driver


class BufferIds(Opaque):
    """It never loads the driver. A program that has device memory has done that."""

    # A forked child inherits this, and must not call a driver that its parent used.
    was_used_by_parent = False

    def __init__(self) -> None:
        self._driver: Driver | None = None

    def driver(self) -> "Driver | None":
        if self._driver is None and not self.was_used_by_parent:
            self._driver = _spi.driver_in_use()
        return self._driver

    def under(self, address: int, nbytes: int) -> "list[Allocation] | None":
        """The allocations that hold a range now. None if there is no driver, or it cannot vouch for all of it."""
        driver = self.driver()
        found = driver.allocations_under(address, address + nbytes) if driver else None
        return found if found and all(allocation.identity[0] for allocation in found) else None

    def disown(self) -> None:
        BufferIds.was_used_by_parent |= self._driver is not None


buffer_ids = PerProcess(BufferIds, BufferIds.disown)
