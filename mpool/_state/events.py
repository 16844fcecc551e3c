"""What a recorder is told. The kernels tell it of registrations and blocks."""

from typing import Any, Protocol

from mpool._base.request import Options
from mpool._native.handles import Handle, Owner


class Observer(Protocol):
    """Each method is called after its call succeeded, on the caller's thread. Pools are given by name."""

    def registered(
        self,
        pool: str,
        handle: object,
        site: int,
        ranges: list[tuple[int, int]],
        options: Options,
        owner: Owner,
        /,
    ) -> None:
        """`ranges` are the (address, nbytes) that were looked up: with `whole`, the entire base.

        A batch makes one call for each, with the same handle.
        """

    def released(self, handle: object) -> None: ...

    def handed_over(self, handle: object, heir: object) -> None:
        """It was released with `after=`. The release of `heir` will end its registration."""

    def owner_ended(self, number: int) -> None:
        """Called before the object's memory goes, possibly inside the allocator, and once for each open pool.

        Only an owner that has `_has_regions` set is reported.
        """

    def allocated(self, pool: str | None, block: Handle, alignment: int, permanent: bool) -> None: ...

    def lent(
        self, arena: Any, address: int, nbytes: int, original: Handle | None, own: list[Handle], site: int
    ) -> None:
        """A heap was opened over this memory, or extended with it. Its closing is a `released` of the arena.

        `own` are the heap's registrations of it. `original` is the one that the caller gave, or else their first.
        """

    def freed(self, block: Handle) -> None: ...

    def did(self, action: str, name: str, *numbers: int) -> None:
        """The action is load, unload, close-module, flush, trim, progress, invalidate or reserve."""

    def finalizing(self) -> None:
        """Called before any teardown."""

    def finalized(self) -> None: ...
