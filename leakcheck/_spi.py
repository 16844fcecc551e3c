"""Everything private in leakcheck that mpool may use. The two are released together, so none of it is promised."""

# Every name here is imported in order to be passed on.
# ruff: noqa: F401
# mypy: implicit-reexport

import typing as _typing

from leakcheck._analysis.findings import LEAK_KINDS, Error, Findings, Leak, group_leaks
from leakcheck._analysis.reachability import analyse
from leakcheck._api.process_ledger import current as current_ledger
from leakcheck._ledger.layout import (
    ADDRESS_READ,
    BLOCK,
    FIRST_WRITER_FLAG,
    FREED_BLOCK,
    GENERATION_MASK,
    GENERATION_SHIFT,
    GROUPS,
    GROUPS_OFFSET,
    KIND_MASK,
    NATIVE,
    PERMANENT,
    RECORDS_OFFSET,
    REGISTRATION,
    RUN_SLOTS,
    VIEWED,
    Record,
    RecordTableHeader,
)
from leakcheck._ledger.names import NAME_BITS
from leakcheck._ledger.stacks import Frame
from leakcheck._report.report import findings_of, print_report
from leakcheck._report.text import LEAK_PHRASES, Layout, error_text, printable, render, write
from leakcheck._support.built import BuiltLibrary, source_files, source_text
from leakcheck._support.opaque import Opaque
from leakcheck._support.procfs import pinned_bytes, read, status_bytes, this_process
from leakcheck._support.sizes import counted, format_size, parse_size
from leakcheck._support.structs import I32, I64, Struct, c_struct
from leakcheck._watcher.roles import Role, in_role, role_finder

if _typing.TYPE_CHECKING:
    from leakcheck._command.exit_status import status_of, tell
    from leakcheck._report.elements import document
    from leakcheck._support.input import InputError
else:
    # A program that only registers memory needs none of these, so it does not pay for the imports.
    _ON_DEMAND = {
        "status_of": "_command.exit_status",
        "tell": "_command.exit_status",
        "document": "_report.elements",
        "InputError": "_support.input",
    }

    def __getattr__(name):
        if name not in _ON_DEMAND:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"leakcheck.{_ON_DEMAND[name]}"), name)
