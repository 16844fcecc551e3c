"""What the parts of one runtime share."""

from types import SimpleNamespace

from leakcheck._spi import Opaque
from mpool._base.errors import FinalizedError, MpoolError, TransportGoneError
from mpool._base.libc import memlock_limit
from mpool._base.settings import AUTOMATIC, local_ranks
from mpool._state.call_sites import call_sites
from mpool._state.events import Observer
from mpool._state.operations import operations
from mpool._state.tables import process_tables

SPARE_BYTES = 64 << 20


class Context(Opaque):
    """It keeps the tables of the process that made it, so in a forked child it still refers to the parent's."""

    def __init__(self, settings: SimpleNamespace) -> None:
        self.tables = process_tables()
        self.sites = call_sites()
        self.operations = operations()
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

    def refusal(self, what: str) -> MpoolError | None:
        """Why the runtime can do nothing new, if that is so."""
        if self.tables.inherited:
            return TransportGoneError(f"{what} belongs to the parent process. Start a Runtime in this one.")
        if self.is_finalized:
            return FinalizedError(f"{what} cannot be used: its runtime was finalized")
        return None
