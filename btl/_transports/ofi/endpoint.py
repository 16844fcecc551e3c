"""Put and get between processes, on the registrations and blocks of an ofi pool."""

import contextlib
import errno
import os
from typing import Any, Self

from btl._core.bits import has_all
from btl._core.errors import TransportError, checked_timeout
from btl._core.regions import Access
from btl._transports.common.runs import in_segments, paired, runs_of, segments_of
from btl._transports.common.shipped import state_of
from btl._transports.common.transfer import TIMEOUT_SECONDS, Transfer, words_for
from btl._transports.ofi.device import OfiDevice
from btl._transports.ofi.engine import Engine
from btl._transports.ofi.transfer import TransferState
from btl._transports.ofi.window import Peer, Span, Window, target_of


def _is_registration(memory: Any) -> bool:
    return hasattr(memory, "segments") and hasattr(memory, "release") and hasattr(memory, "address")


class Endpoint:
    """This process's place on a fabric. A thread serves its peers until `close`, or until the transport unloads.

    `pool` is a pool whose device has the capability `"transfers"`. Any thread may use the endpoint.
    """

    def __init__(self, pool: Any) -> None:
        device = getattr(pool, "device", None)
        if not isinstance(device, OfiDevice):
            raise TypeError(f"an Endpoint needs a pool of the ofi transport, not {pool!r:.80}")
        if "transfers" not in device.capabilities:
            raise TransportError(
                f"{pool.name} cannot have an Endpoint: an adopted domain needs its `info`, with FI_RMA, "
                "FI_EP_RDM and FI_THREAD_SAFE, on a fabric other than efa-direct",
                status=errno.ENOTSUP,
            )
        self._pool, self._device, self._domain = pool, device, state_of(device)
        self._engine = Engine(self._domain)
        self._self = Peer(self._domain.provider, self._engine.start(), os.getpid())

    def expose(self, memory: Any) -> Window:
        """Returns the window through which a peer reaches a registration or block. Keep that held meanwhile."""
        self._engine.check_open()
        segments, (_, runs) = segments_of(memory, self._pool.name), runs_of(memory)
        origins, access = {}, Access.ALL
        for segment in segments:
            region = self._domain.region_of(segment.key)
            origins[segment.key] = 0 if self._device.addressing == "virtual" else region.address
            access &= region.access
            self._engine.expose(segment.key)
        spans = (
            Span(address - origins[segment.key], nbytes, segment.key.remote)
            for address, nbytes, segment in in_segments(runs, segments)
        )
        return Window(self._self, access, tuple(spans))

    def put(self, source: Any, window: Window, *, timeout: float = TIMEOUT_SECONDS) -> None:
        """Copies the elements of a buffer, registration or block to the window's start, and waits until they land.

        Raises `TransportError` on failure, or after `timeout` seconds.
        """
        self.start_put(source, window, timeout=timeout).wait()

    def get(self, target: Any, window: Window, *, timeout: float = TIMEOUT_SECONDS) -> None:
        """Fills a buffer, registration or block from the window's start. It waits and fails as `put` does."""
        self.start_get(target, window, timeout=timeout).wait()

    def start_put(self, source: Any, window: Window, *, timeout: float = TIMEOUT_SECONDS) -> Transfer:
        """Like `put`, but returns at once. Transfers may land in any order."""
        return self._start(True, source, window, timeout)

    def start_get(self, target: Any, window: Window, *, timeout: float = TIMEOUT_SECONDS) -> Transfer:
        """Like `get`, but returns at once."""
        return self._start(False, target, window, timeout)

    def _check_window(self, window: Window, is_put: bool) -> None:
        if not isinstance(window, Window):
            raise TypeError(f"a window comes from Endpoint.expose or Window.from_bytes, not {window!r:.80}")
        peer, access, _ = target_of(window)
        if peer.provider != self._self.provider:
            raise ValueError(f"the window is on {peer.provider}, and this is {self._self.provider}")
        # Access is checked here, since providers report a refusal late or not at all.
        needed = Access.REMOTE_WRITE if is_put else Access.REMOTE_READ
        if not has_all(access, needed):
            raise TransportError(f"the window was not registered for {needed.name}", status=errno.EACCES)

    def _hold(self, memory: Any, access: Access) -> Any:
        """Registers the memory again for one transfer, so that the program may release its own registration.

        The new one is permanent, so that it is not reported as a leak if a dead peer strands it.
        """
        if _is_registration(memory):
            # The transfer must keep its owner alive too.
            owner = getattr(memory, "_kept", None)
            regions = [self._domain.region_of(segment.key) for segment in memory.segments]
            if any(not has_all(region.access, access) for region in regions):
                raise TransportError(f"the target was not registered for {access.name}", status=errno.EACCES)
            return self._pool.register_range(
                memory.address, memory.nbytes, owner=owner, access=access, permanent=True
            )
        with contextlib.suppress(ValueError):
            return self._pool.register(memory, access=access, permanent=True)
        # A view with gaps is taken only with its base. Any other refusal comes again here.
        return self._pool.register(memory, access=access, permanent=True, whole=True)

    def _plan(self, is_put: bool, memory: Any, hold: Any, window: Window, timeout: float) -> TransferState:
        """Cuts a transfer at the edges of runs and regions on both sides, and at the provider's size cap."""
        nbytes, runs = runs_of(memory if _is_registration(memory) else hold, is_target=not is_put)
        if nbytes > window.nbytes:
            raise ValueError(f"{nbytes} bytes do not fit a window of {window.nbytes} bytes")
        peer, spans = target_of(window).peer, list(target_of(window).spans_between(0, nbytes))
        pieces = paired(in_segments(runs, hold.segments), spans, self._device.max_transfer_bytes)
        what = f"{words_for(is_put, nbytes)} process {peer.pid} on {self._pool.name}"
        return TransferState(what, is_put, peer, hold, spans, pieces, timeout)

    def _start(self, is_put: bool, memory: Any, window: Window, timeout: float) -> Transfer:
        self._engine.check_open()
        self._check_window(window, is_put)
        timeout, transfer = checked_timeout(timeout), None
        hold = self._hold(memory, Access.NONE if is_put else Access.LOCAL_WRITE)
        try:
            transfer = self._plan(is_put, memory, hold, window, timeout)
            self._engine.submit(transfer)
        except BaseException:
            if transfer is None or not self._engine.has(transfer):
                hold.release()
            raise
        return Transfer(transfer)

    def close(self) -> None:
        """Cancels what is in flight, and joins the thread. A second close does nothing."""
        self._engine.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<btl.Endpoint on {self._pool.name}{', closed' if self._engine.is_closed else ''}>"
