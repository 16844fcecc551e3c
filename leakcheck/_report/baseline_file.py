"""The file of --write-baseline. It holds only what a comparison uses, so the same leaks give the same bytes."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from msgspec import Struct

from leakcheck._analysis.findings import (
    FAILED_CHECKS,
    HANDLE_LEAK,
    LEAK_KINDS,
    NO_SYMBOLS,
    Amount,
    Error,
    Findings,
    Leak,
    amount_of,
)
from leakcheck._ledger.stacks import DEFAULT_CALLERS, Frame
from leakcheck._report.identity import Call, Identity, identify
from leakcheck._report.repository import Repository, Source
from leakcheck._support.input import InputError
from leakcheck._support.schema import Count, checked

FORMAT = "leakcheck-baseline"


class Entry(NamedTuple):
    identity: Identity
    digests: tuple[str, ...]
    found: Leak | Error


class _Finding(Struct):
    what: str  # The identity's sort.
    kind: str
    calls: list[tuple[str, str, str]]  # The function, its file, and the digest of its line.
    nbytes: Count = 0
    blocks: Count = 0
    times: Count = 0
    warning: bool = False
    native: bool = False
    cut: bool = False  # The stack may have been cut off at its limit.


class _File(Struct):
    findings: list[_Finding]


def entries(findings: Findings, source_of: Callable[[Frame], Source], depth: int | None) -> Iterator[Entry]:
    """Yields the findings that a baseline can excuse."""
    for found in findings.records:
        if not found.suppressed_by and found.kind not in FAILED_CHECKS:
            yield Entry(*identify(found, source_of, depth if isinstance(found, Leak) else None), found)


def render(findings: Findings, depth: int | None = None) -> str:
    if any(error.kind == NO_SYMBOLS for error in findings.errors):
        raise InputError("no baseline was written, because native frames have no names")
    totals: dict[tuple[Any, ...], list[Amount]] = {}
    for identity, digests, found in entries(findings, Repository().source, depth):
        calls = tuple((*call, digest) for call, digest in zip(identity.calls, digests, strict=True))
        is_native = bool(found.stack and found.stack[0].library)
        is_warning = isinstance(found, Error) and (found.is_warning or found.kind == HANDLE_LEAK)
        flags = is_warning, is_native, len(found.stack) >= DEFAULT_CALLERS
        totals.setdefault((calls, identity.sort, found.kind, flags), []).append(amount_of(found))
    texts = []
    for (calls, sort, kind, flags), amounts in sorted(totals.items()):
        figures = zip(Amount._fields, map(sum, zip(*amounts, strict=True)), strict=True)
        marks = zip(("warning", "native", "cut"), flags, strict=True)
        head = {"what": sort, "kind": kind} | {name: value for name, value in (*figures, *marks) if value}
        lines = ",".join(f"\n  {json.dumps(call)}" for call in calls)
        texts.append(f'\n {json.dumps(head)[:-1]}, "calls": [{lines}\n ]}}')
    return f'{{"format": "{FORMAT}", "version": 1, "findings": [{",".join(texts)}\n]}}\n'


def _entry(row: _Finding) -> Entry:
    """The record gets a stack that has as much as the comparison, and its summary, look at."""
    stack = [Frame(row.what, library="?")] * row.native
    stack += [Frame(function, path) for function, path, _ in row.calls]
    stack += stack[-1:] * (DEFAULT_CALLERS - len(stack)) * row.cut
    found: Leak | Error
    if row.kind in LEAK_KINDS:
        found = Leak(row.kind, row.nbytes, row.blocks, tuple(stack))
    else:
        found = Error(row.kind, row.what, tuple(stack), row.times, is_warning=row.warning)
        found = found._replace(nbytes=row.nbytes, blocks=row.blocks)
    identity = Identity(row.what, tuple(Call(function, path) for function, path, _ in row.calls))
    return Entry(identity, tuple(digest for *_, digest in row.calls), found)


def decode(document: object) -> list[Entry]:
    return [_entry(row) for row in checked(document, _File).findings]
