"""The bases of the Python classes whose fields the kernels read and write directly. `layout` describes each field."""

from typing import TYPE_CHECKING, Any

from mpool._native.cpython import class_laid_out_as
from mpool._native.layout import FrontendFields, HandleFields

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
        _parent: Any
        _parts: Any

    class Frontend:
        _cache_table: int
        _heap_table: int
        _cache: Any
        _heap: object
        _state: Any

else:
    Handle = class_laid_out_as(HandleFields)
    Frontend = class_laid_out_as(FrontendFields)
