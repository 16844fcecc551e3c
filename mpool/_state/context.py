"""What the parts of one runtime share."""

from types import FrameType, SimpleNamespace
from typing import Any, Protocol

from leakcheck._spi import Opaque
from mpool._base.errors import FinalizedError, MpoolError, TransportGoneError
from mpool._base.libc import memlock_limit
from mpool._base.settings import AUTOMATIC, local_ranks
from mpool._native.handles import Handle
from mpool._state.call_sites import call_sites
from mpool._state.tables import process_tables

SPARE_BYTES = 64 << 20


class Observer(Protocol):
    """A recorder. Each method is called after its call succeeded, on the caller's thread."""

    def registered(self, handle: Any, request_address: int) -> None:
        """A batch makes one call for each range, with the same handle."""

    def allocated(self, block: Handle, alignment: int) -> None: ...

    def ended(self, handle: object, _: int = 0) -> None:
        """A registration was released, a block freed, or the arena of a heap closed."""

    def handed_over(self, handle: object, heir: object) -> None:
        """It was released with `after=`. The end of `heir` will end its registration."""

    def owner_ended(self, number: int) -> None:
        """Called before the object's memory goes, possibly inside the allocator, and once for each open pool.

        Only an owner that has `_has_regions` set is reported.
        """

    def lent(
        self, arena: Any, address: int, nbytes: int, original: Handle | None, own: list[Handle], site: int
    ) -> None:
        """A heap was opened over this memory, or extended with it.

        `own` are the heap's registrations of it. `original` is the one that the caller gave, or else their first.
        """

    def did(self, action: str, name: str, *numbers: int) -> None:
        """The action is load, unload, close-module, flush, trim, progress, invalidate or reserve."""

    def finalizing(self) -> None:
        """Called before any teardown."""

    def finalized(self) -> None: ...


class Context(Opaque):
    """It keeps the tables of the process that made it, so in a forked child it still refers to the parent's."""

    def __init__(self, settings: SimpleNamespace) -> None:
        self.tables = process_tables()
        self.sites = call_sites()
        self.settings = settings
        self.is_finalized = False
        self.has_advised = False  # Of what to set, where the cache keeps missing.
        self.observer: Observer | None = None
        self.memlock_limit = memlock_limit()
        self.idle_limit_is_automatic = settings.max_idle_bytes == AUTOMATIC
        self.idle_limit_is_memlocks = self.idle_limit_is_automatic and self.memlock_limit is not None
        self.spare_chunks_count_as_idle = (
            self.idle_limit_is_memlocks and settings.pool_spare_bytes == AUTOMATIC
        )
        self._resolve_automatic_settings()
        self.scope = self.tables.ledger.open_scope()

    def _resolve_automatic_settings(self) -> None:
        settings = self.settings
        if self.idle_limit_is_automatic:
            settings.max_idle_bytes = (
                None if self.memlock_limit is None else self.memlock_limit // (4 * local_ranks())
            )
        if settings.pool_spare_bytes == AUTOMATIC:
            idle_limit = settings.max_idle_bytes
            settings.pool_spare_bytes = SPARE_BYTES if idle_limit is None else min(idle_limit, SPARE_BYTES)
        if settings.checking == AUTOMATIC:
            settings.checking = self.tables.ledger.under_command

    def site_of(self, frame: FrameType | None) -> int:
        return self.sites.of(frame, self.settings.num_callers)

    def did(self, action: str, name: str, *numbers: int) -> None:
        if self.observer:
            self.observer.did(action, name, *numbers)

    def refusal(self, what: str) -> MpoolError | None:
        """Why the runtime can do nothing new, if that is so."""
        if self.tables.inherited:
            return TransportGoneError(f"{what} belongs to the parent process. Start a Runtime in this one.")
        if self.is_finalized:
            return FinalizedError(f"{what} cannot be used: its runtime was finalized")
        return None
