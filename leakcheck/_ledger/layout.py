"""The ledger's binary layout.

A record table is one mapping: a `RecordTableHeader`, then `Record`s from `RECORDS_OFFSET`.

Each table has one writer (mpool's kernels, `leakcheck.track`, a C library), which guards it with a lock of its
own and hands out its slots, so writers in different languages never need to agree on a lock. A writer stores
`Record.state` last: a process killed at any point leaves each record whole or vacant.
"""

from leakcheck._support.structs import I32, I64, Struct, c_struct

MAGIC = int.from_bytes(b"LEAKBOOK", "little")
VERSION = 1
RECORDS_OFFSET = 4096
RECORD_BYTES = 64
MAX_RECORDS = (1 << 24) - 1

# So that a check need not read every record, the slots are dealt into groups, a run of neighbours at a time. From
# GROUPS_OFFSET, each group has 8 bytes for the epoch of its newest record. The writer stores that with each record.
GROUPS_OFFSET = 2048
GROUPS = 256
RUN_SLOTS = 128

# Record.state, bits 0 to 7: what the record stands for.
KIND_MASK = 0xFF
VACANT = 0
BLOCK = 1
REGISTRATION = 2
TRACKED = 3
FREED_BLOCK = 4  # Freed but not yet reusable (quarantined, or under a view). Never a leak.

# Record.state, bits 8 to 15: flags that every reader understands.
PERMANENT = 1 << 8  # Meant to last until finalize. Never a leak.
ADDRESS_READ = 1 << 9  # The program read the raw address, so C may hold it.
NATIVE = 1 << 10  # Made by native code: there is no handle, and reachability is unknown.
JUDGED = 1 << 11  # Its scope has closed and reported it. It is not counted again.
VIEWED = 1 << 12  # Of a FREED_BLOCK: a view that the program took of it still keeps its memory pinned.

# Record.state, bits 16 to 31, belong to the writer. Bits 32 to 62 count the slot's reuses.
FIRST_WRITER_FLAG = 1 << 16
GENERATION_SHIFT = 32
GENERATION_MASK = (1 << 31) - 1

# A site is a stack's number in bits 0 to 31. Higher bits, if set, replace the innermost frame's line.
SITE_LINE_SHIFT = 32
# With this bit, the whole site is the number of a stack that may be forgotten (see `names`). Bits 0 to 31 are
# then the number of its innermost frame alone, and the bits between tell it from other stacks with that frame.
PASSING_SITE = 1 << 62


def kind_of(state: int) -> int:
    return state & KIND_MASK


def has_flag(state: int, flags: int) -> bool:
    """Returns whether any of `flags` is set."""
    return (state & flags) != 0


@c_struct
class RecordTableHeader(Struct):
    magic: I64
    version: I64
    pid: I64
    # Set by the ledger, read by the writer.
    limit: I64  # Slots below this have backing store. At the limit, the writer calls `RecordTable.grow`.
    epoch: I64  # Copied into each new record, so that a check can tell what was made during it.
    num_callers: I64  # The least number of frames that a site must have.
    sites_overridden: I64  # Non-zero while any thread overrides its site, so no memo of sites may be used.
    full: I64  # Non-zero once a record could not be stored where the command can read it.
    # Set by the writer.
    used: I64  # Slots below this have been handed out. It starts at 1: slot 0 means "none".
    first_vacant: I64  # Head of the writer's list of vacant slots.
    total_made: I64
    total_ended: I64
    total_bytes: I64
    pinned_bytes: I64  # Registered with devices now, idle regions and spare chunks included.
    peak_pinned_bytes: I64


@c_struct
class Record(Struct):
    state: I64
    address: I64
    nbytes: I64
    site: I64
    epoch: I32
    label: I32  # From `Names.label`, or 0.
    owner: I32  # From `Scope.owner`: a scope and a name, such as a pool's.
    next: I32  # This field and those below belong to the writer.
    link: I64
    end_site: I64
