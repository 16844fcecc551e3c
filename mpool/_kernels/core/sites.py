"""Call sites: a memo in front of the ledger's, keyed on a hash of the frames' code objects and positions."""

from typing import Annotated

from mpool._kernels.compiler.decorators import builtin, inlined, outlined
from mpool._kernels.compiler.intrinsics import bindings, item, tables
from mpool._kernels.core import externals as c
from mpool._kernels.core.basics import call_with_two, records_header
from mpool._native.layout import SITE_MEMO_SLOTS, Object, SiteMemo


@inlined
def hash_frames(frame: Object, depth: int) -> int:
    """A borrowed frame. The code objects are kept alive by `intern_site`, so their addresses identify them."""
    mixed, first = depth, frame
    while frame != 0:
        code = c.PyFrame_GetCode(frame)
        mixed = (mixed ^ int(code) ^ (c.PyFrame_GetLasti(frame) << 44)) * 0x5851F42D4C957F2D
        mixed ^= mixed >> 31
        c.Py_DecRef(code)
        depth -= 1
        caller = c.PyFrame_GetBack(frame) if depth > 0 else 0
        if frame != first:
            c.Py_DecRef(frame)
        frame = caller
    return mixed | (1 << 62)


@outlined
def intern_site(frame: Object, depth: int, mixed: int, memo: SiteMemo) -> int:
    is_overridden = records_header().sites_overridden
    number = c.PyLong_FromLongLong(depth)
    answer = call_with_two(bindings().intern_site, frame or bindings().none, number)
    c.Py_DecRef(number)
    if answer == 0:
        return -1
    site = c.PyLong_AsLongLong(answer)
    c.Py_DecRef(answer)
    if not is_overridden:
        memo.hash = mixed
        memo.site = site
    return site


@builtin
def site_of(frame: Annotated[Object, "FrameType | None"], depth: int) -> int:
    """Returns -1 with an exception set if Python failed. Python code may run in here."""
    depth = max(depth, records_header().num_callers)
    mixed = hash_frames(frame, depth)
    memo = item(SiteMemo, tables().site_memo, ((mixed * 0x2545F4914F6CDD1D) >> 48) & (SITE_MEMO_SLOTS - 1))
    if memo.hash == mixed and not records_header().sites_overridden:
        return memo.site
    return intern_site(frame, depth, mixed, memo)
