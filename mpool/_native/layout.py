"""Every table that Python and the kernels share, declared once. Index 0 of each table means "none"."""

import ctypes
import mmap
import os
from collections.abc import MutableSequence
from typing import Annotated, Any, NamedTuple

from leakcheck._spi import FIRST_WRITER_FLAG, I32, I64, Struct, c_struct

PAGE = mmap.PAGESIZE
CACHE_LINE = 64
Padding = Annotated[Any, ctypes.c_int64 * 8]


class Distinct(NamedTuple):
    """Marks a kind of integer that kernels cannot mix with any other. To Python it is an `int`."""

    name: str


RegionIndex = Annotated[int, ctypes.c_int64, Distinct("RegionIndex")]
RegionIndex32 = Annotated[int, ctypes.c_int32, Distinct("RegionIndex")]
Hold = Annotated[int, ctypes.c_int64, Distinct("Hold")]
Ticket = Annotated[int, ctypes.c_int64, Distinct("Ticket")]
Object = Annotated[int, ctypes.c_void_p, Distinct("Object")]  # A PyObject *.
# To a kernel these are all `Object`. The text is the type that a builtin's callers see in `functions`.
AnyObject = Annotated[Object, "Any"]
IntList = Annotated[Object, "list[int]"]
HandleObject = Annotated[Object, "Handle"]
OwnerObject = Annotated[Object, "Owner"]

# Region.state is one word, so that one atomic operation changes it. From the lowest bit: the reference count, five
# flags, the phase, the access, the kind, the key's form, and a generation that tells one use of a slot from the next.
LOCKFREE_REF = 1  # One C caller holds the region through this bit, with no lock and no ledger record.
HOLD = 2  # Bits 1 to 24 count all other holds.
HOLDERS = (1 << 25) - 1
VALID = 1 << 25  # A lookup may find it.
STALE = 1 << 26  # Its pages changed hands.
REFERENCED = 1 << 27  # Used by a path that does not reorder the LRU list, so it gets a second chance.
LISTED = 1 << 28  # In the LRU list.
RECORDED = 1 << 29  # The lock-free reference has been given a ledger record after all.
PHASE = 3 << 30
REGISTERING = 0 << 30  # The device is being asked. It is in the tree already, so that no event is missed.
LIVE = 1 << 30
QUEUED = 2 << 30  # In the cache's `pending_deregister` list.
DEREGISTERING = 3 << 30  # One thread has claimed it and is calling the device, or tried and failed.
ACCESS_SHIFT = 32
ACCESS_BITS = 15
KIND_SHIFT = 36
KIND_BITS = 7
KEY_FORM = 3 << 39
INTEGER_KEY = 0 << 39
STRUCT_KEY = 1 << 39
OBJECT_KEY = 2 << 39  # `key_local` is a reference that the region owns.
REGION_GENERATION_SHIFT = 41
REGION_GENERATION_BITS = (1 << 22) - 1

# What keeps a region from going stale. The kinds below SHARED are kept while idle.
WATCHED = 0  # The userfaultfd monitor, and the hooks too if they run.
HOOKED = 1  # The hooks in libc and the dynamic loader.
MANUAL = 2  # The caller, who invalidates.
OWNED = 3  # The object that it was made for, whose requests alone hit it.
IDENTIFIED = 4  # The hooks and the change time of its file; or, checked by Python, CUDA's ids of its memory.
SHARED = 5  # Its holders: it goes at the last release.
PRIVATE = 6  # Its one holder; no lookup finds it.
CHUNK = 7  # The heap that mapped it.
HOOKED_KINDS = (1 << WATCHED) | (1 << HOOKED) | (1 << IDENTIFIED)  # Those that a hook marks as stale.
EVERY_KIND = -1

# An owner's number is positive, and is never used again. These stand in for one.
RAW = 0  # A request by address, or a region that is tied to no object.
UNKNOWN_OWNER = -1  # A request for an object whose owner cannot be observed, or has ended.
LENT = -2  # A region that goes at its last release, and until then is shared only through Python's checks.

# How an owner is observed. The end of the first two is seen before their memory is given back.
ARRAY_OWNER = 1  # A numpy array that owns its data: through its allocator.
STORAGE_OWNER = 2  # A torch storage: through a weak reference, and its methods that move it.
BUFFER_OWNER = 3  # Any other buffer: through a weak reference.
DESCRIBED_OWNER = 4  # The same for an object that only Python can describe, such as a DLPack exporter.

# Why a region is leaving, for the log. 0 is its last release, or teardown. Those up to DEVICE_FULL are evictions.
POOL_FULL, OVER_IDLE_BUDGET, DEVICE_FULL = range(1, 4)
FLUSHED, FORKING, UNMAPPED, INVALIDATED, OWNER_ENDED, UNWATCHED, REPLACED, AT_RISK, FILE_CHANGED = range(
    4, 13
)

# The `cache=` modes. The last is that of a heap's own requests.
AUTO_MODE, OWNER_MODE, HELD_MODE, MANUAL_MODE, OFF_MODE, CHUNK_MODE = range(6)
# The kinds of region that a request may hit, in a byte for each mode.
_ALWAYS_FRESH = HOOKED_KINDS | (1 << SHARED) | (1 << CHUNK)
HIT_KINDS_BY_MODE = int.from_bytes(
    [
        _ALWAYS_FRESH,
        (1 << OWNED) | (1 << SHARED) | (1 << CHUNK),
        _ALWAYS_FRESH,
        _ALWAYS_FRESH | (1 << MANUAL),
    ],
    "little",
)
EXACT_SHIFT = (
    16  # In a mask of kinds to hit: those from here on serve only if the region is no wider than need be.
)
PRIVATE_ONLY = 1 << 8  # In a mask of kinds: the change does no harm to shared chunks.
AS_MONITORED = -1  # In place of a kind: that of whatever can vouch for the memory, or else SHARED.

# Bits of Cache.has_work. Kernels can do the last three.
WORK_NOW = 1
WORK_AT_NEXT_CALL = 2  # A deregister that is to be tried again. The reaper leaves it alone.
DEREGISTERS_DUE = 4
OVER_BUDGET = 8
DROPS_DUE = 16  # Regions have gone, whose Python objects wait for a thread that has the GIL.

CLOSED_TO_CALLS = 1 << 62  # In `Cache.calls`.
# How a call begins, as bits. Without the first two, the thread has the GIL, and lets go of it if it can.
FROM_C, THROUGH_PYTHON, EVEN_IF_CLOSED = 1, 2, 4
# How a hold ends, as bits. To undo a request, the regions that were registered for it go too.
UNDO, ONE_OF_MANY, NOT_KEPT = 1, 2, 4
FOR_EVER = -1  # As a patience, which is otherwise in nanoseconds.
SLOWEST_REGISTER = 20  # How many times as long as a deregister it may keep another thread waiting.
IN_DEVICE = 1  # Added to a thread's current cache while the device itself is running.
RAISED, GIVEN_UP = -1, -2  # In `RegionNote.failure`.

# A hold is a region's index, shifted, with these flags.
HOLD_SHIFT = 2
COVERS = 1  # The holder's bytes reach every page of a SHARED region.
FRESH = 2  # The region was registered for this hold.

# A record's ticket is its generation above its index.
INDEX_BITS = 24
INDEX_MASK = (1 << INDEX_BITS) - 1

# Our flags in a ledger record's state.
DAMAGED = FIRST_WRITER_FLAG  # Held bytes were unmapped or invalidated.
UNREPORTED = FIRST_WRITER_FLAG << 1  # They were unmapped, and Python has not recorded the error yet.
ON_BLOCK = FIRST_WRITER_FLAG << 2  # A raw range of a heap's memory: no view keeps its block from reuse.
GUARDED = FIRST_WRITER_FLAG << 3  # The block has red zones.
POISONED = FIRST_WRITER_FLAG << 4
TRACED = FIRST_WRITER_FLAG << 5  # tracemalloc knows the block.
LOCKFREE_RECORD = FIRST_WRITER_FLAG << 6  # `link` is a C ticket, not a hold.
TAIL_GUARDED = FIRST_WRITER_FLAG << 7  # The block's only red zone is in what it leaves of its span.
AUTOMATIC_BLOCK = FIRST_WRITER_FLAG << 8  # The block has no handle, and goes back with its last view.
TALLIED = FIRST_WRITER_FLAG << 9  # It is counted in its heap's or its cache's `Tally` for its site.
QUARANTINED = FIRST_WRITER_FLAG << 10
INDEXED = FIRST_WRITER_FLAG << 11  # The registration is in the index of holders.
AWAITED = FIRST_WRITER_FLAG << 12  # Its handle has ended, and its memory waits for a transfer or for the GPU.
SETTLED = FIRST_WRITER_FLAG << 13  # The program said what the freed block waits for, so it needs no fence.
PINNED = FIRST_WRITER_FLAG << 14  # The registration does not keep its memory, and ends with its owner.

# What a lease adds to its block's `leases`: this if it is behind a view that the program took, and else 1.
VIEW_LEASE = 1 << 32

# Why `register_region` or `allocate` gave no index.
NO_ROOM = 0
LEDGER_AT_LIMIT = -1
TABLE_FULL = -2
TRY_AGAIN = -3  # Another thread has changed what the plan rested on.
REFUSED = -4  # By the device, or by the plan's own check.

MONITOR_STOPPED, MONITOR_RUNNING, MONITOR_FAILED = range(3)


class SystemCalls(NamedTuple):
    """The numbers of those that are hooked, and of two that a hook makes."""

    mmap: int
    munmap: int
    mremap: int
    madvise: int
    mprotect: int
    brk: int
    shmat: int
    remap_file_pages: int
    pkey_mprotect: int
    process_madvise: int
    mlock: int
    mlock2: int
    munlock: int
    mlockall: int
    munlockall: int
    shmctl: int
    gettid: int


SYSTEM_CALLS = (
    SystemCalls(9, 11, 25, 28, 10, 12, 30, 216, 329, 440, 149, 325, 150, 151, 152, 31, 186)
    if os.uname().machine == "x86_64"
    else SystemCalls(222, 215, 216, 233, 226, 214, 196, 234, 288, 440, 228, 284, 229, 230, 231, 195, 178)
)
HOOKED_CALLS = SYSTEM_CALLS[:-2]
ROOT_SLOTS, DOUBT_SLOTS = 1 << 10, 1 << 8

EVERYTHING = (1 << 63) - 1
HOST_BITS = 56
HOST_LIMIT = 1 << HOST_BITS  # Host addresses lie below; other memory is in windows of this size above.
HINT_SLOTS = 1 << 22
HINT_BYTES = 8 * HINT_SLOTS  # Twice a cache's part: caches start at different places, so as not to collide.
SITE_MEMO_SLOTS = 1 << 14
MEMO_SLOTS = 1 << 8
WATCH_COUNTS = 1 << 12
DISCARD_SLOTS = 1 << 12
EVENT_LOG_SLOTS = 1 << 16
HIT_COUNTERS = 64
BLOCK_DOMAIN = 0x6D700001
REGION_DOMAIN = 0x6D700002
HIT_ONLY, NO_GIL = 1 << 16, 1 << 17
HUGE_PAGE = PAGE * (PAGE // 8)  # What one page of page table entries maps.
# A miss is not merged with a neighbour that shares less than this part of each region, in Python or in a kernel.
NEGLIGIBLE_SHARE = 4
SMALL_STRETCH_SLOTS = 1 << 8
SECOND_BITS = 20

MIN_ALIGNMENT = 64
LARGEST_SMALL_BLOCK = 16 << 10
SPAN_BINS = 384
SITE_TALLIES = 256
HOLDER_RUN = 32  # Slots of the ledger that are flagged together.
LARGEST_BLOCK = 1 << 47
POISON_BYTE = 0xDD
RED_ZONE_BYTE = 0xFB


@c_struct
class Region(Struct):
    """All that a hit reads, in one cache line."""

    state: I64
    start: I64
    end: I64
    key_local: I64
    key_remote: I64
    key_handle: I64
    cache: I32  # `Cache.number`; 0 once it has left the tree.
    covering: I32  # Holds with COVERS. With none, parts of a SHARED region may have been freed unseen.
    previous: RegionIndex32
    next: RegionIndex32


@c_struct
class Node(Struct):
    """The rest of a region, at the same index: its place in the interval tree, and in the order of registering."""

    left: RegionIndex32
    right: RegionIndex32
    max_end: I64
    serial: I64


@c_struct
class RegionNote(Struct):
    """What few regions need, at the same index."""

    surcharge: I32  # The bytes that Linux charges for it beyond its size.
    reason: I32
    failure: I32  # Why its last deregister failed: an errno, RAISED or GIVEN_UP.
    failures: I32
    thread: I64  # That which is calling the device for it, where another may have to wait for that.
    # These are dropped once it has been deregistered, and so never if that fails for good.
    released: Object  # What its last holder kept.
    loan: Object  # What keeps the memory that it was made for in place, after that object's release or end.
    error: Object
    file: Object  # What keeps `file_stamp`, and its descriptor.
    file_stamp: I64


@c_struct
class FileStamp(Struct):
    """The file under a region, as it was before the region was registered."""

    descriptor: I64
    inode: I64
    changed: I64  # In nanoseconds.
    events: I64  # The `FileEvents` in which it is watched, or 0.
    watch: I64
    modifications: I64


@c_struct
class FileEvents(Struct):
    """What an inotify instance has reported."""

    descriptor: I64  # The address of a word that has its number, or -1.
    overflows: I64
    counts: Annotated[Any, ctypes.c_int64 * WATCH_COUNTS]  # By the low bits of each watch's number.


@c_struct
class Sums(Struct):
    held: I64
    idle: I64
    viewed: I64


@c_struct
class Extent(Struct):
    start: I64
    end: I64


@c_struct
class Discard(Struct):
    start: I64
    end: I64
    time: I64


@c_struct
class RegionList(Struct):
    head: RegionIndex32
    tail: RegionIndex32


@c_struct
class IdleBudget(Struct):
    idle_bytes: I64
    limit: I64
    below: I64  # Only regions that start below this count.
    has_surcharges: I64  # Until one has, no hit need read a region's note.
    whole: I64  # The limit, while no heap has a share of it.
    caches: I64  # How many count against it. 0 while Python has yet to decide that.
    evictions_until_advice: I64  # It stops at 1 until Python has given the advice, and is then 0.


@c_struct
class DeviceFunctions(Struct):
    """A device's `reg` and `dereg`, as btl.h declares them. A library sets both to 0 once it is closed."""

    register: I64
    deregister: I64
    context: I64


@c_struct
class Device(Struct):
    """One device, and the lock around its calls. See `call_lock` in the kernels."""

    semaphore: Padding  # A sem_t.
    holder: I64  # A thread's id, or 0.
    depth: I64
    python_waiters: I64
    caller: I64  # The thread that is inside a call which no second call may join, or 0.
    calls: I64  # Twice the number of such calls so far, and 1 more during a deregister.
    is_concurrent: I64
    allows_any_thread: I64
    may_hide_a_lock: I64  # It is the program's own Python, and names no lock.
    is_closed: I64
    was_interrupted: I64  # It may have been left holding a lock of its own.
    functions: I64  # Its own `DeviceFunctions`, or 0 if it is written in Python.
    python: Object  # The btl.Device.
    register_method: Object  # The Python functions that `functions` stand for.
    deregister_method: Object
    lock: Object  # Its trait `lock`, or 0.


@c_struct
class HitCounter(Struct):
    thread: I64
    hits: I64
    guest_hits: I64  # Of other threads that hash to this counter.
    padding: Annotated[Any, ctypes.c_int64 * 5]


@c_struct
class Cache(Struct):
    """One pool's index of regions, with its limits and counts."""

    # Read by every hit.
    open: I64
    number: I64  # Never reused.
    page_hints: I64  # Its part of `ProcessTables.page_hints`.
    lockfree_kinds: I64  # The kinds that C may hit without the lock or a record.
    is_hooked: I64  # Its runtime relies on the hooks, whenever they are trusted.
    budget: I64  # An `IdleBudget`, or 0.
    hit_counters: I64
    mode: I64  # The pool's default.
    access: I64
    grain: I64  # The alignment or a page, whichever is less: memory changes hands in no smaller pieces.
    cap: I64
    overlap: I64
    by_address: I64
    needs_owners: I64  # Owners decide what is kept here, and do not merely save a system call.
    fast_path: I64  # It is open, and takes host memory.
    is_recorded: I64
    has_buffer_ids: I64  # CUDA has vouched for some of its regions, so only Python can hit device memory.
    ledger_owner: I64  # The `owner` of its records.
    is_fenced: I64  # A deregister must wait for the GPU.
    num_callers: I64
    ticket_site: I64
    records: I64  # As in `ProcessTables`. They differ in a forked child.
    device: I64  # Its `Device`.
    python: Object  # The Cache whose table this is. Its gate keeps it for as long as a call is counted.
    callbacks: Object  # The list of those that hear of each deregister.
    is_native: I64  # The device's own functions may be called. See `routes` in the kernels.
    is_overheard: I64  # Python is to hear of each call.
    needs_plans: I64  # No miss is ordinary.
    keeps_idle: I64
    has_shared_chunks: I64
    keeps_idle_for_owners: I64
    monitor_kind: I64  # That of a region for a bare address, or AS_MONITORED until Python has found it.
    longest_stall: I64  # How many nanoseconds a deregister may keep another thread waiting.
    alignment: I64
    small_stretches: I64  # The memo of its `HugePageMeter`, if it has one.
    padding: Padding
    calls: I64  # How many are in flight. Teardown waits for them.
    has_work: I64
    is_reapers: I64  # No thread of the program's is about to do that work.
    deregistering: I64  # How many regions the device is being called for.
    root: RegionIndex
    root_word: I64  # The address of its word in `ProcessTables.roots`, or 0.
    lru: Annotated[RegionList, RegionList]  # Least recently used first. Held regions leave it lazily.
    pending_deregister: Annotated[RegionList, RegionList]
    failed: Annotated[RegionList, RegionList]  # To be tried again, or given up.
    gone: Annotated[RegionList, RegionList]  # See DROPS_DUE.
    next_cache: I64
    max_regions: I64
    max_bytes: I64
    regions: I64
    nbytes: I64
    peak_bytes: I64
    total_bytes: I64
    hits: I64
    misses: I64
    shared_misses: I64  # Those of them that made a SHARED region.
    evictions: I64
    invalidations: I64
    # Of its registrations that are in the index of holders.
    holders: I64
    holder_bytes: I64
    untallied: I64
    tallies: I64  # The address of SITE_TALLIES of them.


@c_struct
class ProcessTables(Struct):
    """The process's one set of tables."""

    lock: Padding  # A pthread_mutex_t.
    lock_holder: I64  # Kept by the checked build only.
    first_cache: I64  # Of those that are open.
    first_heap: I64  # Of those that are open.
    watches: I64  # A `Cache` whose regions are the mappings known to be watched.
    chunks: I64  # A `Cache` whose regions are the heaps' chunks, each with its `Chunk` as its key.
    doubts: I64  # A `Cache` whose regions may be shared or file-backed. See `doubts` in the kernels.
    doubts_added: I64
    locks: I64  # A `Cache` whose regions are the pages that `mlock` devices have locked.
    regions_used: I64
    first_vacant_region: RegionIndex
    last_serial: I64
    spans_used: I64
    first_vacant_span: I64
    block_holds: I64  # Records with ON_BLOCK.
    unreported: I64  # Records with UNREPORTED.
    holders_root: RegionIndex
    first_flagged_run: I64  # Its number plus 1, or 0.
    discards: I64  # A ring of the latest `Discard`s.
    discards_seen: I64
    monitor_errno: I64
    monitor_ready: I64  # The monitor's thread sets it to 1 once it has started, or to a negative errno.
    userfaultfd_device: I64  # With the inode, what tells our descriptor from another file with its number.
    userfaultfd_inode: I64
    stop_page: I64  # A watched page. Unmapping it tells the monitor's thread to end.
    new_watch_edges: I64  # Made by events since Python last counted the edges of the watches.
    spare_watch_edges: I64  # How many of those the budget has room for.
    watches_need_tidying: I64
    reaper_is_woken: I64
    reaper_semaphore: Padding  # A sem_t.
    event_log: I64  # While recording, a ring of the `Extent`s that events touched.
    events_logged: I64
    impossible_bytes: I64  # No mapping can grow to this size, though Linux takes it for a valid one.
    # The hooks use these without the lock.
    doubt_reports: Annotated[Any, Extent * DOUBT_SLOTS]
    doubts_reported: I64
    doubts_waiting: I64
    doubts_lost: I64  # While it is not 0, every range is in doubt.
    changes_listed: I64  # A bit for each of `changes` that is the range of a hooked call in flight.
    changes_unlisted: I64
    changes: Annotated[Any, Extent * 64]
    roots_used: I64
    roots: Annotated[Any, ctypes.c_int64 * ROOT_SLOTS]  # See `roots` in the kernels.
    padding: Padding
    # Read by every hit, and seldom written.
    calls_until_poll: I64  # See `mpool._state.waits`. 0 while nothing waits.
    regions: I64
    nodes: I64
    page_hints: I64
    region_limit: I64
    spans: I64
    span_limit: I64
    records: I64  # Our table in the ledger.
    handles: Object  # A list with each record's Registration, Batch or Block.
    labels: Object  # A dict of the labels' numbers.
    stale_chunks: I64  # How many chunks have `is_stale`.
    borrowed_heaps: I64  # How many heaps lie over the callers' own memory.
    site_memo: I64
    flagged_runs: I64  # See `holders` in the kernels.
    region_notes: I64
    region_owners: I64  # For each region, the number of the owner that it was made for.
    monitor_state: I64
    monitor_busy: I64
    userfaultfd: I64
    hook_lapses: I64  # How often libc's code may have changed, or a hook could not mark its regions.
    hook_has_stalled: I64  # The last hook that wanted the lock waited for it in vain.
    hooks_trusted_until: I64  # The number of lapses at which they are trusted no longer, or 0.
    hooked_function: I64  # The address of libc's munmap, and its first two words when the hooks were tested.
    hooked_word: I64
    hooked_next_word: I64
    hooks_missed_a_change: I64  # userfaultfd saw it, so some code makes its own system calls.
    hooks_probe: I64  # A hooked call that takes this page away sets it to zero.
    libc_code: Annotated[Extent, Extent]


@c_struct
class KeyMemo(Struct):
    """The objects that were last made for a region whose key is numbers. Making them again is much of a hit's time."""

    serial: I64
    key: Object
    segments: Object


@c_struct
class OwnerMemo(Struct):
    """An entry of `Bindings.owners`, to be found without making an int for its key."""

    key: I64
    owner: Object  # The dict has the reference.


@c_struct
class Bindings(Struct):
    """The Python objects and callbacks that the kernels use."""

    none: Object
    int_type: Object
    array_type: Object  # numpy.ndarray, once the program has imported it.
    plain_array_type: Object  # The same, if its instances lie in memory as `ArrayFields` says.
    tensor_type: Object  # torch.Tensor, likewise once imported.
    tensor_storage: Object  # Four of torch's methods, which a hit has no time to look up.
    tensor_is_neg: Object
    storage_data_ptr: Object
    storage_nbytes: Object
    read_tensor: I64  # torch's `dltensor_from_py_object_no_sync`, if it has one.
    bytes_type: Object
    bytearray_type: Object
    memoryview_type: Object
    lease_type: Object
    owner_type: Object
    raw_owner: Object  # The two Owners whose numbers are RAW and UNKNOWN_OWNER.
    unknown_owner: Object
    owners: Object  # A dict of the live Owners, by their `key`.
    array_handlers: Object  # A dict from each numpy allocator to our wrapper of it, and from that to itself.
    wrap_array_handler: Object
    adopt_owner: Object
    storage_type: Object  # torch.UntypedStorage, once one has been seen.
    storage_offset: I64  # Where such an object points to its `StorageFields`, or 0 if that is not known.
    storage_deleter: I64  # The function with which torch's plain allocator frees.
    storage_allocator: I64  # An `ArrayHandler` that calls it.
    our_deleter: I64
    closure_deleter: I64  # That of a storage from `torch.from_numpy`, and the code of its `ArrayClosure`.
    array_closure: I64
    pin_type: Object
    segment_type: Object
    loan_type: Object
    request_type: Object
    accesses: Object  # A tuple of every btl.Access, by its value.
    host: Object
    exception_type: Object
    deferred: Object  # Of `mpool._state.operations`, as are the next two.
    own_threads: Object
    thread_key: I64
    active_threads: Object  # The dict whose size `threading.active_count` gives.
    python_register: I64  # The trampolines.
    python_deregister: I64
    name_obj: Object  # Names of attributes.
    name_nbytes: Object
    name_generation: Object
    name_copy: Object
    name_is_neg: Object
    name_untyped_storage: Object
    name_register: Object
    name_deregister: Object
    name_acquire: Object
    name_release: Object
    name_logging: Object
    modules: Object  # sys.modules.
    log_levels: Object  # The dict in which our logger remembers which levels it takes, or 0.
    debug_level: Object
    method_type: Object
    true: Object
    key_type: Object
    registration_type: Object
    block_type: Object
    is_tracing: Object
    intern_site: Object
    # Functions that take a Cache and a number. `mpool._api.compiled_methods` says which each is.
    wants_debug: Object
    request_for: Object
    after_register: Object
    before_deregister: Object
    catch_up: Object
    refuse: Object
    window_of: Object
    after_owner_end: Object
    owner_ended: Object
    # Functions that take a handle and a number.
    plan: Object
    keep_for_teardown: Object
    observe_register: Object
    observe_end: Object
    observe_alloc: Object
    watcher_role: I64  # The function that finds a thread's marker in leakcheck's watcher, or 0.
    after_free: Object
    due: Object  # The set of what the next poll looks at.
    poll_due: Object
    pool_register: Object
    pool_register_range: Object
    heap_alloc: Object
    heap_try_alloc: Object
    heap_empty: Object
    false: Object
    zero: Object
    float_type: Object
    str_type: Object
    access_type: Object
    refusal_types: Object  # The exceptions with which an object says that it cannot be described.
    modes: Object  # A dict from each `cache=` mode to its number.
    name_access: Object  # Names of keyword arguments.
    name_alignment: Object
    name_cache: Object
    name_dtype: Object
    name_label: Object
    name_permanent: Object
    name_timeout: Object
    name_whole: Object
    automatic_type: Object
    free_automatic: Object
    exporter_of: Object
    tensor_over: Object
    item_types: (
        Object  # A dict from each dtype that `empty` has seen to its size, and its numpy.dtype or None.
    )
    new_array: I64  # numpy's PyArray_NewFromDescr.
    pooled_handler: Object  # Our numpy allocator.
    pooled_arrays: Object  # A dict from the data of each array in a heap to its AutomaticBlock.
    newest_pooled: Object  # The latest of them is here instead, since most arrays are short-lived.
    array_source: Object  # The context variable that `numpy_allocator` sets.
    make_array_room: Object
    pool_pin: Object
    order_of: Object
    registration_key: Object
    registration_address: Object
    registration_segments: Object
    registration_generation: Object
    registration_offset: Object
    registration_runs: Object
    block_key: Object
    registration_release: Object
    registration_exit: Object
    block_free: Object
    block_exit: Object
    tuple_hash_offset: I64  # See `cpython`.
    c_miss: Object
    c_catch_up: Object
    main_thread: I64
    one_run: Object  # An array of one row of `runs`, once numpy is in use.
    owner_memos: Annotated[Any, OwnerMemo * MEMO_SLOTS]
    key_memos: Annotated[Any, KeyMemo * MEMO_SLOTS]  # By the low bits of the serial.
    last_owner_number: I64  # Here and not in the tables, because owners outlive a fork.


@c_struct
class SiteMemo(Struct):
    hash: I64
    site: I64


@c_struct
class Span(Struct):
    """A run of bytes in a chunk: free, or one block's."""

    start: I64
    nbytes: I64
    chunk: I64  # 0 while this entry of the table is vacant.
    record: I32  # Of its block, live or freed. 0 if the span is free.
    is_returning: I32  # Only the quarantine or a fence keeps its block from reuse.
    previous: I32  # In its bin.
    next: I32
    before: I32  # Its neighbours in the chunk.
    after: I32


@c_struct
class Chunk(Struct):
    start: I64
    nbytes: I64
    origin: I64  # The address from which alignment is counted.
    first_span: I64
    occupied: I64  # Spans in use, quarantined ones too.
    is_checked: I64  # Checking mode paints its blocks.
    cuts: I64  # An ascending array of the addresses in it at which a region ends.
    cut_count: I64
    widest: I64  # The most bytes with no cut in them. Only a larger block may lie across one.
    exposed: I64  # Some of it was registered as foreign memory.
    added: RegionIndex  # Its index in `ProcessTables.chunks`, once its spans are in the heap's lists.
    mapping: Object  # What keeps its memory in place. Its Python side owns the reference.
    owner: Object  # Its Python side. It is 0 for a chunk of the caller's memory.
    window: I64  # Added to its addresses, this gives their place in a cache's tree. It is 0 for host memory.
    # Once a block of it has been asked for its key, if it is one region of one pool: that key, region and cache.
    key: Object
    key_region: RegionIndex
    key_cache: I64
    page_map: I64  # For each page, a span that begins on it. Where none does, it has any index.
    lost_pages: I64  # For each page, 32 bits that are set when it is discarded or invalidated.
    has_marks: I64  # Some of those are set.
    losses: I64  # How many times it has lost pages.
    is_stale: I64  # It has not been registered again since, and gets no new blocks.


@c_struct
class Totals(Struct):
    current: I64
    peak: I64
    total: I64


@c_struct
class Tally(Struct):
    """What one call site has in a heap or a cache."""

    site: I64
    nbytes: I64
    blocks: I64


@c_struct
class Heap(Struct):
    """One arena's lists of spans, its quarantine, and its counts."""

    open: I64
    next_heap: I64
    arena: Object
    fast_path: I64
    is_recorded: I64
    has_work: I64
    ledger_owner: I64  # The `owner` of its records.
    num_callers: I64
    checking: I64
    red_zone: I64
    margin: I64  # The room that a block is given for each red zone. It is 0 where room is bounded.
    on_device: I64
    is_borrowed: I64  # It lies over the caller's memory.
    room: I64  # No chunk larger than this can be added. It is EVERYTHING until a refusal shows otherwise.
    occupied: I64  # Spans in use.
    untallied: I64  # Those of them that no `Tally` counts.
    quarantine_limit: I64
    quarantine_bytes: I64
    quarantine_head: I64
    quarantine_tail: I64
    # Freed blocks that the GPU may still use, oldest first. See `mpool._heap.cooling`.
    cooling_head: I64
    cooling_tail: I64
    cooling_in: I64  # The bytes that have ever joined them, and that have left.
    cooling_out: I64
    fence_at: I64  # Python is to record a fence once `cooling_in` reaches this. 0 if no block cools.
    spare_bytes: I64
    spare_limit: I64
    blocks: I64
    requested: I64  # A `Totals`.
    spans: I64
    largest: I64  # The most that the fast path may allocate.
    filled_bins: Annotated[MutableSequence[int], ctypes.c_int64 * (SPAN_BINS // 64)]  # A bit for each.
    bins: Annotated[MutableSequence[int], ctypes.c_int32 * SPAN_BINS]  # Free spans, by size.
    tallies: Annotated[Any, Tally * SITE_TALLIES]


@c_struct
class HandleFields(Struct):
    """A Registration, a Block or a Lease, as it lies in memory."""

    refcount: I64
    type: I64
    table: I64  # Its `Cache` or `Heap`.
    ticket: Ticket  # Of its ledger record; 0 once released or freed.
    address: I64
    nbytes: I64
    site: I64
    end_site: I64
    flags: I64  # Of an AutomaticBlock, its label. Of a Registration, whether a recording leaves it out.
    is_one_run: I64  # A registration's bytes are known to be its elements, in order.
    revokes: I64  # Its regions are its own, and its release waits until they are deregistered.
    leases: I64  # Views and other claims that keep a block from reuse. Of a lease, its own share.
    freed_record: I64  # Of a freed block that waits for its leases.
    kept: Object  # What keeps a registration's memory in place.
    owner: Object  # The Owner of a registration's memory.
    parent: Object  # A registration's cache, a block's arena, or a lease's block.
    parts: Object  # The holds of a registration with several segments, or the mapping that it keeps.


@c_struct
class OwnerFields(Struct):
    """An Owner, as it lies in memory: what we know of the object whose end frees some memory."""

    refcount: I64
    type: I64
    number: I64
    form: I64  # How it is observed. 0 for the two that stand for no object.
    key: I64  # An array's data, or any other object's address.
    start: I64
    end: I64
    synced_serial: I64  # Regions up to this serial have had the wait for unmap events while it lived.
    has_regions: I64  # Some region may have to go when it ends.
    loans: I64  # While there is one, an array's memory is neither freed nor reallocated.
    allocator: I64  # The `ArrayHandler` that frees it after the last loan, once the array is done with it.
    is_guarded: I64  # It is a storage whose memory will be freed through our deleter.
    below: Object  # Of a storage from `torch.from_numpy`, the Owner of the array.
    memory: Object  # "cuda:N", or unset for host memory.
    pins: Object  # A dict of its Pins, by their Cache.
    reference: Object  # The weak reference whose callback it is.


@c_struct
class ArrayFields(Struct):
    """The start of a numpy array, from numpy 1.22 on."""

    refcount: I64
    type: I64
    data: I64
    ndim: I64
    dimensions: I64
    strides: I64
    base: Object
    descr: I64
    flags: I32
    padding: I32
    weak_references: I64
    buffer_info: I64
    mem_handler: Object  # A capsule of an `ArrayHandler`.


ARRAY_IS_IN_ORDER, ARRAY_OWNS_DATA, ARRAY_IS_WRITABLE = 1, 4, 0x400
ARRAY_IS_CONTIGUOUS = 3  # Either bit: C's order, or Fortran's.


@c_struct
class ArrayHandler(Struct):
    """numpy's PyDataMem_Handler: an array's allocator. Each function takes `context` first."""

    name_and_version: Annotated[Any, ctypes.c_int64 * 16]
    context: I64
    malloc: I64
    calloc: I64
    realloc: I64
    free: I64


@c_struct
class StorageFields(Struct):
    """The start of torch's StorageImpl."""

    methods: I64
    counts: I64
    data: I64
    deleter: I64  # It is called with `context`.
    context: I64
    device: I64
    nbytes: I64


@c_struct
class ArrayClosure(Struct):
    """The `context` of a storage from `torch.from_numpy`: a C++ function that drops the array."""

    data: I64
    array: Object
    unused: I64
    manager: I64
    code: I64


@c_struct
class FrontendFields(Struct):
    """A Pool, a Runtime or a Heap, as it lies in memory."""

    refcount: I64
    type: I64
    cache_table: I64
    heap_table: I64  # 0 while the compiled `alloc` must not be used.
    cache: Object
    heap: Object  # The arena whose table that is.
    state: Object  # Its PoolState or RuntimeState.


@c_struct
class RegionOut(Struct):
    """mpool_region, of mpool.h."""

    base: I64
    nbytes: I64
    key_local: I64
    key_remote: I64
    key_handle: I64


@c_struct
class CacheTable(Struct):
    """mpool_cache, of mpool.h."""

    struct_size: I64
    cache: I64
    acquire: I64
    release: I64
    invalidate: I64


@c_struct
class Request(Struct):
    """What one caller asks for. A kernel serves it if it can, and otherwise has Python plan it."""

    cache: I64
    start: I64  # The range to cover.
    end: I64
    access: I64
    mode: I64
    granule: I64
    owner: Object
    # For its record. ON_BLOCK says that the range is raw, so that it needs that flag if it lies on a heap.
    address: I64
    nbytes: I64
    flags: I64
    site: I64
    label: I64
    handle: Object  # 0 for a C caller.
    # The outcome.
    ticket: Ticket
    failure: I64  # An errno or RAISED, if the device was asked and refused.
    error: Object  # What it raised.


@c_struct
class BatchTable(Struct):
    """One `register_many`. Each array has `count` 64-bit integers."""

    count: I64
    next: I64  # The ranges before this one have been read, or served.
    common: Annotated[Request, Request]  # Its fields that all the ranges share.
    starts: I64
    sizes: I64
    tickets: I64
    # Only a batch of objects has these.
    cover_starts: I64
    cover_ends: I64
    accesses: I64
    kept: Object  # A list. Of a batch of raw ranges, whatever it keeps.
    owners: Object  # A list.
    parts: Object  # A list that has a list of holds for each range that Python planned.


@c_struct
class BufferFacts(Struct):
    address: I64
    nbytes: I64
    readonly: I64


@c_struct
class Reach(Struct):
    """The range of memory that a strided array touches."""

    offset: I64  # Of the lowest byte, from the first element. It is negative where a stride is.
    nbytes: I64  # -1 if a size is negative, or no address space could hold it.
    is_dense: I64  # The elements fill the range, in any order of dimensions, as a transposed array's do.
    is_in_order: I64  # They fill it in C's order.


@c_struct
class DLTensor(Struct):
    data: Annotated[int, ctypes.c_uint64]
    device_type: I32
    device_id: I32
    ndim: I32
    code: Annotated[int, ctypes.c_uint8]
    bits: Annotated[int, ctypes.c_uint8]
    lanes: Annotated[int, ctypes.c_uint16]
    shape: I64
    strides: I64
    byte_offset: I64
