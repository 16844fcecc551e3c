"""The bases of the Python classes whose fields the kernels read and write directly. `layout` describes each field."""

from typing import TYPE_CHECKING, Any

from mpool._native.cpython import class_laid_out_as
from mpool._native.layout import FrontendFields, HandleFields, OwnerFields

if TYPE_CHECKING:

    class Handle:
        _table: int
        _ticket: int
        _address: int
        _nbytes: int
        _site: int
        _end_site: int
        _flags: int
        _revokes: int
        _leases: int
        _kept: object
        _owner: "Owner"
        _parent: Any
        _parts: Any

    class Frontend:
        _cache_table: int
        _heap_table: int
        _cache: Any
        _heap: object
        _state: Any

    class Owner:
        _number: int
        _form: int
        _key: int
        _start: int
        _end: int
        _has_regions: int
        _memory: str
        _reference: object

        def __call__(self, reference: object, /) -> None: ...

else:
    Owner = class_laid_out_as(OwnerFields)
    Handle = class_laid_out_as(HandleFields)
    Frontend = class_laid_out_as(FrontendFields)
