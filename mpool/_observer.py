"""What a recorder is told. While a runtime has an observer, every call takes the Python path."""

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from mpool._batch import Batch
    from mpool._block import Block
    from mpool._pool import Pool
    from mpool._registration import Registration
    from mpool._request import Options


class Observer(Protocol):
    """Each method is called after its call succeeded, on the caller's thread."""

    def registered(
        self, pool: "Pool", handle: "Registration | Batch", ranges: list[tuple[int, int]], options: "Options"
    ) -> None:
        """`ranges` are the (address, nbytes) that were looked up: with `whole`, the entire base."""

    def released(self, handle: "Registration | Batch") -> None: ...

    def allocated(self, pool: "Pool | None", block: "Block", alignment: int, permanent: bool) -> None: ...

    def freed(self, block: "Block") -> None: ...

    def did(self, action: str, name: str, *numbers: int) -> None:
        """load, unload, close-module, flush, progress, invalidate (address, nbytes) or reserve (nbytes)."""

    def finalizing(self) -> None:
        """Before any teardown."""

    def finalized(self) -> None: ...
