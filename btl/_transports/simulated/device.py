"""A simulated device, which checks each request against its traits."""

import bisect
import errno
import itertools
from collections.abc import Mapping
from typing import Any

from btl._core.bits import ADDRESS_LIMIT, has_all, is_aligned
from btl._core.contract import Device
from btl._core.errors import from_errno
from btl._core.regions import Key, Request, split_memory
from btl._transports.simulated.referee import Referee, Region

# Each field of a key is its serial number, so keys also tell which of two regions is the older.
next_serial = itertools.count(1).__next__


class SimulatedDevice(Device):
    def __init__(
        self, referee: Referee, name: str, ports: int, traits: Mapping[str, Any], capacity_bytes: int | None
    ) -> None:
        vars(self).update(traits, name=name, active_ports=ports)  # The component has checked all of these.
        self._referee, self._capacity_bytes = referee, capacity_bytes
        self.is_closed = False
        self._regions: dict[Key, Region] = {}
        self._spans: list[tuple[str, int, int, Key]] = []  # Sorted; kept only where overlap is forbidden.
        self._bytes = 0

    def register(self, request: Request) -> Key:
        referee, component = self._referee, self._referee.component
        address, nbytes, access, memory = request
        with referee.call("register", self, address, nbytes), referee.lock:
            if objection := self._objection(request):
                raise referee.violation(
                    f"register of {nbytes} bytes at {address:#x} on {self.name}: {objection}"
                )
            what = f"{component.name}:{self.name} cannot register {nbytes} bytes at {address:#x}"
            if self.max_regions is not None and len(self._regions) >= self.max_regions:
                raise from_errno(what, errno.ENOSPC, f"It holds at most {self.max_regions} regions.")
            if self._capacity_bytes is not None and self._bytes + nbytes > self._capacity_bytes:
                raise from_errno(what, errno.ENOMEM, f"It holds at most {self._capacity_bytes} bytes.")
            backend_key = component.backend_device.register(request) if component.backend_device else None
            serial = next_serial()
            key = Key(serial, serial, serial)
            self._regions[key] = referee.live[key] = Region(
                self.name, address, nbytes, access, memory, key, backend_key
            )
            self._bytes += nbytes
            component.registers += 1
            if not self.overlap:
                bisect.insort(self._spans, (memory, address, address + nbytes, key))
            return key

    def _objection(self, request: Request) -> str | None:
        """Return why this device's traits forbid the request, or None if they allow it."""
        address, nbytes, access, memory = request
        if address < 0 or nbytes <= 0 or address + nbytes > ADDRESS_LIMIT:
            return "the range is empty or overflows"
        if not (is_aligned(address, self.alignment) and is_aligned(nbytes, self.alignment)):
            return f"it is not aligned to {self.alignment}"
        if self.max_region_bytes is not None and nbytes > self.max_region_bytes:
            return f"it is past max_region_bytes ({self.max_region_bytes})"
        if not has_all(self.access, access):
            return f"access {access!r} was requested, and {self.access!r} is supported"
        try:
            kind, _ = split_memory(memory)
        except ValueError as error:
            return str(error)
        if kind not in self.memory:
            return f"memory {memory!r} was requested, and {self.memory} is supported"
        if touched := self.touching(address, nbytes, memory):
            return f"it overlaps the region at {touched[0].address:#x}"
        return None

    def touching(self, address: int, nbytes: int, memory: str) -> list[Region]:
        """Return the regions that have bytes of a range, highest first. Overlap must be forbidden."""
        found = []
        for index in reversed(range(bisect.bisect_left(self._spans, (memory, address + nbytes)))):
            its_memory, _, end, key = self._spans[index]
            if its_memory != memory or end <= address:
                break
            found.append(self._regions[key])
        return found

    def use(self, address: int, nbytes: int, memory: str) -> Region | None:
        what = f"use of {nbytes} bytes at {address:#x} on {self.name}"
        touched = self.touching(address, nbytes, memory)
        for region in touched:
            if region.key in self._referee.stale:
                raise self._referee.violation(
                    f"{what}: the region at {region.address:#x} is stale, since its memory was freed"
                )
            if address < region.address or address + nbytes > region.address + region.nbytes:
                raise self._referee.violation(f"{what}: the region at {region.address:#x} has only a part")
        return touched[0] if touched else None

    def deregister(self, key: Key) -> None:
        referee, component = self._referee, self._referee.component
        known = self._regions.get(key) if isinstance(key, Key) else None
        if known:
            referee.failed_deregisters.add(key)  # It counts as failed until it has succeeded.
        address, nbytes = (known.address, known.nbytes) if known else (0, 0)
        with referee.call("deregister", self, address, nbytes), referee.lock:
            if not known or key not in self._regions:
                raise referee.violation(
                    f"deregister on {self.name} of {key!r}, unknown or already deregistered"
                )
            if component.backend_device:
                component.backend_device.deregister(known.backend_key)
            del self._regions[key], referee.live[key]
            referee.stale.discard(key)
            referee.failed_deregisters.discard(key)
            self._bytes -= nbytes
            component.deregisters += 1
            if not self.overlap:
                del self._spans[bisect.bisect_left(self._spans, (known.memory, address))]

    def close(self) -> None:
        with self._referee.call("close", self), self._referee.lock:
            self.mark_closed()

    def mark_closed(self) -> None:
        # A region whose deregister failed is not the caller's fault.
        if not self.is_closed and (untried := self._regions.keys() - self._referee.failed_deregisters):
            self._referee.violation(f"close of {self.name} with {len(untried)} live regions")
        self.is_closed = True
