"""CUDA's buffer ids, which tell one allocation of device memory from a later one at the same address."""

from typing import TYPE_CHECKING, Any

from btl import _spi
from leakcheck._spi import Opaque
from mpool._state.fork import PerProcess

if TYPE_CHECKING:
    from btl._spi import Allocation


class BufferIds(Opaque):
    """It never loads the driver. A program that has device memory has done that."""

    # A forked child inherits this, and must not call a driver that its parent used.
    was_used_by_parent = False

    def __init__(self) -> None:
        self._driver: Any = None

    def under(self, address: int, nbytes: int) -> "list[Allocation] | None":
        """The allocations that hold a range now. None if there is no driver, or it cannot vouch for all of it."""
        if self._driver is None and not self.was_used_by_parent:
            self._driver = _spi.driver_in_use()
        found = self._driver and self._driver.allocations_under(address, address + nbytes)
        return found if found and all(allocation.identity[0] for allocation in found) else None

    def disown(self) -> None:
        BufferIds.was_used_by_parent |= self._driver is not None


buffer_ids = PerProcess(BufferIds, BufferIds.disown)
