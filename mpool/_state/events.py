"""What a recorder is told. The kernels tell it of registrations and blocks."""

from typing import Protocol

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
        """Another handle will end this one's registration."""

    def owner_ended(self, number: int) -> None:
        """Called before the object's memory goes, possibly inside the allocator, and once for each open pool.

        Only an owner that has `_has_regions` set is reported.
        """

    def allocated(self, pool: str | None, block: Handle, alignment: int, permanent: bool) -> None: ...

    def heap_opened(self, registration: Handle, original: Handle, permanent: bool, label: int) -> None:
        """`original` was given to `Pool.heap`, or is the heap's own. The heap's closing is a `released`."""

    def freed(self, block: Handle) -> None: ...

    def did(self, action: str, name: str, *numbers: int) -> None:
        """The action is load, unload, close-module, flush, trim, progress, invalidate or reserve."""

    def finalizing(self) -> None:
        """Called before any teardown."""

    def finalized(self) -> None: ...
