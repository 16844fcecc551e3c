"""Everything private in leakcheck that mpool may use. The two are released together, so none of it is promised."""

import typing as _typing

from leakcheck._findings import LEAK_KINDS, Error, Findings, Leak, group_leaks
from leakcheck._layout import (
    ADDRESS_READ,
    BLOCK,
    FIRST_WRITER_FLAG,
    FREED_BLOCK,
    GENERATION_MASK,
    GENERATION_SHIFT,
    KIND_MASK,
    NATIVE,
    PERMANENT,
    RECORDS_OFFSET,
    REGISTRATION,
    BookHeader,
    Record,
)
from leakcheck._ledger import current as current_ledger
from leakcheck._names import NAME_BITS
from leakcheck._opaque import Opaque
from leakcheck._procfs import pinned_bytes, read, this_process
from leakcheck._reachability import analyse
from leakcheck._report import findings_of
from leakcheck._struct import I32, I64, Struct, layout
from leakcheck._support.sizes import counted, format_size, parse_size
from leakcheck._watcher.roles import Role, in_role

if _typing.TYPE_CHECKING:
    from leakcheck._exit_status import status_of, tell
    from leakcheck._formats.elements import document
    from leakcheck._input import InputError
    from leakcheck._support.code_cache import CodeCache, source_digest, source_files, user_cache_folder
    from leakcheck._text import LEAK_PHRASES, Layout, error_text, print_report, printable, render, write
else:
    # A program that only registers memory needs none of these, so it does not pay for the imports.
    _ON_DEMAND = {
        "status_of": "_exit_status",
        "tell": "_exit_status",
        "document": "_formats.elements",
        "InputError": "_input",
        "CodeCache": "_support.code_cache",
        "source_digest": "_support.code_cache",
        "source_files": "_support.code_cache",
        "user_cache_folder": "_support.code_cache",
        "LEAK_PHRASES": "_text",
        "Layout": "_text",
        "error_text": "_text",
        "print_report": "_text",
        "printable": "_text",
        "render": "_text",
        "write": "_text",
    }

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"leakcheck.{_ON_DEMAND[name]}"), name)


__all__ = [
    "ADDRESS_READ",
    "BLOCK",
    "FIRST_WRITER_FLAG",
    "FREED_BLOCK",
    "GENERATION_MASK",
    "GENERATION_SHIFT",
    "I32",
    "I64",
    "KIND_MASK",
    "LEAK_KINDS",
    "LEAK_PHRASES",
    "NAME_BITS",
    "NATIVE",
    "PERMANENT",
    "RECORDS_OFFSET",
    "REGISTRATION",
    "BookHeader",
    "CodeCache",
    "Error",
    "Findings",
    "InputError",
    "Layout",
    "Leak",
    "Opaque",
    "Record",
    "Role",
    "Struct",
    "analyse",
    "counted",
    "current_ledger",
    "document",
    "error_text",
    "findings_of",
    "format_size",
    "group_leaks",
    "in_role",
    "layout",
    "parse_size",
    "pinned_bytes",
    "print_report",
    "printable",
    "read",
    "render",
    "source_digest",
    "source_files",
    "status_of",
    "tell",
    "this_process",
    "user_cache_folder",
    "write",
]
