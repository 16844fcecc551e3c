"""What the watcher adds to the run folder of `leakcheck._ledger.journal`, and the C declarations of all of it.

Its journal has three further entries:

    ["watcher", frames in a stack]                            second
    ["interface", number, name, noun, allocates, handle is an address, is a handle]    the last three are 0 or 1
    ["native-site", number, called function, [[library, modified, offset], ...], [[function, file, line], ...]]

The first native frame is the called function's own, and the Python frames follow the native ones. `modified` is
the library's time in nanoseconds.

What is registered now is a NATIVE record in its table, with the interface's number as its owner. Its `link` is the
slot of the event in which it lost its memory or its context, and its `end_site` is the slot of what it is attached
to. An event is a FREED_BLOCK record there: `next` is the `Event`, `epoch` how often it happened, `site` where,
`end_site` where the registration was made, and `link` where it was released. Sites that no record names may be
dropped from the journal at any time. Only an event has an `address`, and that is negated, so that valgrind does not
take it for a pointer. The table's `epoch` becomes 1 when the process exits normally. `board` has what all of a run's
processes share.

The record of a handle that stands for no memory has a number of handles as its size, and is in none of the table's
totals. The 8 bytes at HANDLES_OFFSET count such records, and the first request too.
"""

import ctypes
import json
import sys
from enum import IntEnum

from leakcheck._analysis.kernel_check import UNPIN_SECONDS
from leakcheck._ledger import journal, layout, stacks
from leakcheck._support import procfs
from leakcheck._watcher import board
from leakcheck._watcher.roles import Role

# AddressSanitizer refuses to start behind a preloaded library, although ours passes everything on to it.
ANY_LINK_ORDER = "verify_asan_link_order=0"
HANDLES_OFFSET = 1024
MUSL_LOADER = "/ld-musl-"
# The called function of a site that an allocator's hook saw. Its stack starts inside the allocator.
HOOKED_DELETE = "hook: operator delete"
HOOKED_FREE = "hook: free"


class Event(IntEnum):
    RELEASED_UNKNOWN = 1
    RELEASED_AGAIN = 2
    UNMAPPED = 3
    FREED = 4
    CLOSED = 5
    MAKER_UNLOADED = 6  # The library that made the call.
    PROVIDER_UNLOADED = 7  # The library that was called.
    MISMATCHED = 8  # A library's block was passed to free.
    RELEASED_BY_CLOSING = 9
    RELEASED_BY_UNMAPPING = 10
    RELEASED_LATE = 11  # The library had already shut down.
    REFUSED = 12  # An mlock, for lack of room. It is no finding, and becomes a note.


def _struct(declared: type[ctypes.Structure]) -> str:
    fields = "".join(f"int{8 * ctypes.sizeof(kind)}_t {name}; " for name, kind, *_ in declared._fields_)
    return f"typedef struct {{ {fields}}} {declared.__name__};"


def _named(module: object, names: str, prefix: str = "") -> dict[str, object]:
    return {prefix + name: getattr(module, name) for name in names.split()}


def c_declarations() -> str:
    constants = {
        **_named(
            layout, "MAGIC VERSION RECORDS_OFFSET MAX_RECORDS NATIVE VACANT BLOCK REGISTRATION FREED_BLOCK"
        ),
        **_named(journal, "RUN_VARIABLE CALLERS_VARIABLE KERNEL_VARIABLE PARENT_VARIABLE INTACT BROKEN"),
        **_named(stacks, "DEFAULT_CALLERS MAX_CALLERS"),
        **_named(procfs, "RANK_VARIABLES"),
        **_named(board, "NAME WATCHED USED EXITS NOTES BYTES", "BOARD_"),
        **_named(
            sys.modules[__name__], "HANDLES_OFFSET ANY_LINK_ORDER MUSL_LOADER HOOKED_DELETE HOOKED_FREE"
        ),
        **{f"EVENT_{event.name}": event.value for event in Event},
        **{f"NOTE_{note.name}": ord(note.value) for note in board.Note},
        **{f"ROLE_{role.name}": role.value for role in Role},
        "UNPIN_MILLISECONDS": int(UNPIN_SECONDS * 1000),
    }
    # C writes numbers and plain strings as JSON does, and a list without its brackets.
    defines = (f"#define {name} {json.dumps(value).strip('[]')}" for name, value in constants.items())
    structs = _struct(layout.RecordTableHeader), _struct(layout.Record)
    return "\n".join(["#define _GNU_SOURCE", "#include <stdint.h>", *structs, *defines, ""])
