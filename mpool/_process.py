"""What a process has one of: the loaded kernels and their tables, the ledger's book, and the monitor.

It is made for the first runtime. A forked child makes its own, and what it inherited never touches it.
"""

import _tracemalloc
import ctypes
import errno
import os
import sys
import warnings
from _thread import RLock, get_ident
from bisect import bisect_right, insort
from collections.abc import Callable
from itertools import count
from operator import attrgetter
from types import CodeType, FrameType
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import btl
from leakcheck._spi import Opaque, current_ledger
from mpool._errors import LimitError, MpoolError
from mpool._gate import Gate
from mpool._memory import libc, reserve_table
from mpool._monitor import Monitor
from mpool._native import layout
from mpool._native.layout import Bindings, Node, Region, SiteMemo, Span, World
from mpool._native.loader import immortal, native
from mpool._native.objects import install_fast_methods

if TYPE_CHECKING:
    from mpool._cache import Cache
    from mpool._chunk import Chunk
    from mpool._runtime import Runtime

_MOST_REGIONS = 1 << layout.INDEX_BITS
_MOST_SPANS = 1 << 22
_MOST_CODE_OBJECTS = 50_000
_start_of = attrgetter("start")

# The Python objects that the kernels need, by their name in `Bindings`. Each module adds its own.
BOUND: dict[str, object] = {
    "none": None,
    "true": True,
    "int_type": int,
    "key_type": btl.Key,
    "request_type": btl.Request,
    "is_tracing": _tracemalloc.is_tracing,
    "intern_site": lambda frame, depth: current().intern_site(frame, depth),
}


def _load_kernels() -> None:
    from mpool._native.store import object_code

    if not hasattr(native, "bindings"):
        native.load(object_code())
        bindings = Bindings.from_address(native.address("mpool_bindings"))
        for name, value in BOUND.items():
            setattr(bindings, name, immortal(value))
        in_child = ctypes.c_void_p(native.address("mpool_after_fork_in_child"))
        # glibc has pthread_atfork only as a static wrapper of this.
        (getattr(libc, "__register_atfork", None) or libc.pthread_atfork)(None, None, in_child, None)
        native.bindings = bindings
    install_fast_methods(native.bindings)


def _reserve_tables(world: World) -> None:
    """Under a limit on address space, the tables are smaller."""
    import resource

    allowed = resource.getrlimit(resource.RLIMIT_AS)[0]
    share = 1 if allowed == resource.RLIM_INFINITY else max((32 << 30) // max(allowed, 1), 1)
    sizes = [ctypes.sizeof(Region), ctypes.sizeof(Node), ctypes.sizeof(Span)]
    while True:
        counts = [_MOST_REGIONS // share, _MOST_REGIONS // share, _MOST_SPANS // share]
        tables = []
        try:
            for size, number in zip(sizes, counts, strict=True):
                tables.append(reserve_table(size * number))
            break
        except OSError:
            for table, size, number in zip(tables, sizes, counts, strict=False):
                libc.munmap(table, size * number)
            share *= 4
            if share > 1024:
                raise
    world.regions, world.nodes, world.spans = tables
    world.region_limit, _, world.span_limit = counts
    world.regions_used = world.spans_used = 1
    world.hints = reserve_table(layout.HINT_BYTES)
    world.discards = reserve_table(ctypes.sizeof(layout.Discard) * layout.DISCARD_SLOTS)
    world.site_memo = reserve_table(ctypes.sizeof(SiteMemo) * layout.SITE_MEMO_SLOTS)


class Process(Opaque):
    def __init__(self) -> None:
        _load_kernels()
        self.ledger = current_ledger()
        self.book = self.ledger.open_book()
        self.world = World.from_address(native.address("mpool_world"))
        ctypes.memset(ctypes.addressof(self.world), 0, ctypes.sizeof(World))
        try:
            _reserve_tables(self.world)
        except OSError as error:
            raise MpoolError(f"cannot map mpool's tables: {error.strerror}. Raise `ulimit -v`.") from error
        self.world.book = self.book.address
        self.world.handles = immortal(self.book.handles)
        self.cache_numbers = count(1)
        self._chunk_tree = layout.Cache(number=next(self.cache_numbers))
        self.world.chunks = ctypes.addressof(self._chunk_tree)
        self.monitor = Monitor(self)
        self.runtimes: list[Runtime] = []
        self.caches: list[Cache] = []
        # By the id of its component. A gate lives while a pool refers to it, or for ever once it is stuck.
        self.gates = WeakValueDictionary[int, Gate]()
        self.chunks: list[Chunk] = []  # Of all heaps, by address.
        # Work that may call a transport, as (cache, thread) by a token. Teardown waits for it.
        self.operations: dict[object, tuple[Cache, int]] = {}
        # Work that came up in the middle of an operation, by whose it is. It is done when one ends.
        self.queued: dict[object, Callable[[], object]] = {}
        self.own_threads: set[int] = set()  # They never call a device with threading="caller".
        self._code_objects: dict[int, CodeType] = {}
        self.ledger.at_exit(self._finalize_runtimes)
        self.ledger.on_snapshot(self._bring_ledger_up_to_date)

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy of its parent's. It is so from the fork itself."""
        return self.world.book != self.book.address

    def gate_of(self, component: btl.Component) -> Gate:
        with _starting:
            return self.gates.setdefault(id(component), Gate(component))

    def forget(self, runtime: "Runtime") -> None:
        if runtime in self.runtimes:
            self.runtimes.remove(runtime)
        self.queued.pop(runtime, None)

    def is_in_operation(self) -> bool:
        thread = get_ident()
        return any(worker == thread for _, worker in list(self.operations.values()))

    def run_queued(self) -> None:
        if self.queued and get_ident() not in self.own_threads and not self.is_in_operation():
            for whose in list(self.queued):
                if work := self.queued.pop(whose, None):
                    work()

    def region(self, index: int) -> Region:
        return Region.from_address(self.world.regions + index * ctypes.sizeof(Region))

    def serial(self, index: int) -> int:
        return Node.from_address(self.world.nodes + index * ctypes.sizeof(Node)).serial

    def grow_ledger(self) -> None:
        if not self.book.grow():
            limit = f"{self.book.header.limit:,}"
            raise LimitError(
                f"{limit} blocks and registrations are outstanding, which is the limit", status=errno.ENOSPC
            )

    def intern_site(self, frame: FrameType | None, depth: int) -> int:
        """The memo knows a code object by its address, so none that it has seen may die while it remembers."""
        if len(self._code_objects) > _MOST_CODE_OBJECTS:
            ctypes.memset(self.world.site_memo, 0, ctypes.sizeof(SiteMemo) * layout.SITE_MEMO_SLOTS)
            self._code_objects = {}
        caller = frame
        for _ in range(depth):
            if caller is None:
                break
            self._code_objects[id(caller.f_code)] = caller.f_code
            caller = caller.f_back
        return self.ledger.site(frame, depth)

    def describe_site(self, site: int) -> str:
        frame = self.ledger.stack(site)[0]
        return f"{os.path.basename(frame.file)}:{frame.line}" if frame.file else frame.function

    def add_chunk(self, chunk: "Chunk") -> None:
        insort(self.chunks, chunk, key=_start_of)

    def chunks_touching(self, start: int, end: int) -> "list[Chunk]":
        chunks = self.chunks[:]
        first = max(bisect_right(chunks, start, key=_start_of) - 1, 0)
        return [
            chunk
            for chunk in chunks[first : bisect_right(chunks, end - 1, key=_start_of)]
            if chunk.end > start
        ]

    def _bring_ledger_up_to_date(self) -> None:
        for runtime in list(self.runtimes):
            runtime._look_for_errors()

    def _finalize_runtimes(self) -> None:
        for runtime in reversed(list(self.runtimes)):
            try:
                runtime._finalize(exiting=True)
            except KeyboardInterrupt:
                return  # The user wants out now, and the kernel unpins what is left.


_current: Process | None = None
_starting = RLock()


def current() -> Process:
    global _current
    if _current is None:
        with _starting:
            _current = _current or Process()
    return _current


def program_frame() -> FrameType:
    """The innermost frame that is not ours."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("mpool._", "leakcheck._")):
        frame = frame.f_back
    return frame


def warn(message: str) -> None:
    """A RuntimeWarning at the program's own line."""
    frame, outside, level = sys._getframe(), program_frame(), 1
    while frame is not outside and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def _start_afresh_in_child() -> None:
    global _current, _starting
    parent, _current, _starting = _current, None, RLock()
    if parent is None:
        return
    immortal(parent)  # Its mappings stay readable, and none of its finalizers runs.
    for runtime in parent.runtimes:
        runtime._disown()
    parent.monitor.disown()
    for gate in list(parent.gates.values()):
        gate.disown()


os.register_at_fork(after_in_child=_start_afresh_in_child)
