"""MPOOL_RECORD=FILE: a runtime's activity, written as a scenario that expects the same figures and leaks."""

import ctypes
import gc
import re
import sys
from collections import Counter, deque
from typing import Any, NamedTuple

import btl
from btl._spi import keeps_idle_for_owners
from leakcheck._spi import ADDRESS_READ, PERMANENT, Opaque, analyse, printable
from mpool._api.pins import Pin
from mpool._api.pool import Pool
from mpool._api.registration import Registration
from mpool._api.runtime_state import RuntimeState
from mpool._base.interrupts import RLock
from mpool._base.request import Options
from mpool._base.settings import SETTINGS
from mpool._freshness.owners import is_known
from mpool._heap.allocator import RUNTIME_NAME
from mpool._heap.borrowed import BorrowedArena
from mpool._native.handles import Handle, Owner
from mpool._native.layout import AUTOMATIC_BLOCK, HOOKED_KINDS, INDEX_MASK, Request
from mpool._native.loader import native
from mpool._tools.scenario.record.address_space import AddressSpace
from mpool._tools.scenario.record.recording_file import RecordingFile

_FIGURES = ("hits", "misses", "evictions", "invalidations", "peak_registered_bytes", "peak_requested_bytes")
_SLACK_PERCENT = 3


class _Held(NamedTuple):
    names: list[str]  # A batch has one for each range.
    ending: str = "release"  # The step that ends it.
    record: int = 0  # A block's place in the ledger.
    proxy: int = 0  # Of a heap, the `id` of a registration that is lost when it is.


def _word(name: str) -> str:
    return re.sub(r"[^\w.;-]", "_", name)


def _pool_word(pool: str) -> str:
    return ":".join(map(_word, pool.split(":", 1)))


def _pool_option(pool: str) -> str:
    return f" pool={_pool_word(pool)}"


def _access(access: int) -> str:
    return (btl.Access(access).name or "none").lower().replace("_", "-").replace("|", ",")


def _traits(device: btl.Device) -> list[str]:
    defaults = btl.Device(by_address=device.by_address)
    spelled = {
        "alignment": f"alignment={device.alignment}",
        "overlap": "overlap=no",
        "max_region_bytes": f"max-region-bytes={device.max_region_bytes}",
        "max_regions": f"max-regions={device.max_regions}",
        "access": f"access={_access(device.access)}",
        "memory": f"memory={','.join(device.memory)}",
        "threading": f"threading={device.threading}",
        "keep_idle": "keep-idle=no",
    }
    return [
        *["by-address=yes"] * device.by_address,
        *(text for trait, text in spelled.items() if getattr(device, trait) != getattr(defaults, trait)),
        *["idle-for-owners=yes"] * (keeps_idle_for_owners(device) and not device.keep_idle),
    ]


class Recorder(Opaque):
    """It knows handles by `id`, and so never keeps one reachable. The ledger keeps them alive until they end."""

    def __init__(self, runtime: RuntimeState, pattern: str) -> None:
        self._runtime, self._context = runtime, runtime.context
        self._tables = self._context.tables
        self._file = RecordingFile(pattern)
        self._write = self._file.write
        self._lock = RLock()  # Guards everything below, and the order of lines.
        self._space = AddressSpace(self._tables.header, self._write)
        self._declared: set[str] = set()
        self._has_started = self._needs_monitor = False
        self._uses_hooks = self._context.settings.monitor == "hooks"
        self._objects: dict[int, str] = {}  # By the number of each one's owner.
        self._ended_owners: deque[int] = deque()  # Added to without the lock, and written at the next step.
        self._held: dict[int, _Held] = {}
        self._pins: dict[int, tuple[int, str]] = {}  # The number of each one's owner, and its `pool=`.
        self._blocks: dict[int, str] = {}  # By each one's place in the ledger.
        self._spare_names: dict[str, list[str]] = {"b": [], "h": [], "o": [], "p": []}
        self._names_made = Counter[str]()
        self._write(f"# A recording of: {printable(' '.join(sys.orig_argv))[:500]}")
        for name, value in vars(self._context.settings).items():
            if value != SETTINGS[name].default and name != "num_callers":
                self._write(f"set {name} {value}")

    def _start(self) -> None:
        if not self._has_started:
            self._has_started = True
            if self._uses_hooks or self._context.settings.monitor == "userfaultfd":
                self._write("require hooks" if self._uses_hooks else "require monitor")
            self._write("init" if self._declared else "init transports=none")
        while self._ended_owners:
            if name := self._objects.pop(self._ended_owners.popleft(), None):
                self._write(f"destroy {name}")
                self._spare_names["o"].append(name)
        self._space.catch_up()

    def _new_name(self, prefix: str) -> str:
        if self._spare_names[prefix]:
            return self._spare_names[prefix].pop()
        self._names_made[prefix] += 1
        return f"{prefix}{self._names_made[prefix]}"

    def _comment(self, site: int) -> str:
        return f"  # {printable(self._context.sites.describe(site))[:200]}"

    def _label(self, number: int) -> str:
        """A scenario's words have no escapes, so a label with both kinds of quote loses its double ones."""
        if not (text := self._tables.ledger.names.owners.get(number)):
            return ""
        return f" label='{text}'" if "'" not in text else ' label="{}"'.format(text.replace('"', "'"))

    def _in_block(self, address: int, nbytes: int) -> str | None:
        if chunk := native.chunk_at(address):
            index = native.block_at(chunk.address, address) if chunk.table.added else 0
            record = self._tables.records.record(index)
            offset = address - record.address
            if (name := self._blocks.get(index)) and 0 <= offset <= record.nbytes - nbytes:
                return f"{name}+{offset}"
        return None

    def _cache_mode(self, pool: Pool, address: int, nbytes: int, options: Options) -> str:
        """The replay's memory can all be watched, so what could not be here must not stay idle there."""
        if options.cache != "auto" or options.memory != "host" or not pool.device.keep_idle:
            return options.cache
        watched: list[int] = []
        native.list_regions(pool._cache.address, address, address + nbytes, HOOKED_KINDS, watched)
        if not watched:
            return "held"
        if not (self._needs_monitor or self._uses_hooks):
            self._write("require monitor")
        self._needs_monitor = True
        return "auto"

    def _in_object(self, owner: Owner, address: int, memory: str) -> str:
        """Writes an `object` for an owner that is new to the recording."""
        if owner._number not in self._objects:
            name, nbytes = self._new_name("o"), owner._end - owner._start
            self._objects[owner._number] = name
            owner._has_regions = True  # So that we hear of its end.
            like = "" if native.ends_before_its_memory(owner) else " like=buffer"
            self._write(f"object {name} {self._space.place(owner._start, nbytes, memory)} {nbytes}{like}")
        return f"{self._objects[owner._number]}+{address - owner._start}"

    def owner_ended(self, number: int) -> None:
        if number in self._objects:
            self._ended_owners.append(number)

    def registered(self, handle: Any, request_address: int) -> None:
        if getattr(handle, "_flags", False):  # It is a heap's, and not its first.
            return
        cache, request = handle._parent, Request.from_address(request_address)
        address, nbytes = cache.from_index(request.start)[0], request.end - request.start
        options, owner = cache.options_of(request), ctypes.cast(request.owner, ctypes.py_object).value
        with self._lock:
            pool = self._runtime.pools[cache.name]
            self._start()
            words = _pool_option(pool.name) * (len(self._runtime.pools) > 1)
            if isinstance(handle, Pin) and self._pinned(handle, request.site, options, owner, words):
                return
            words += f" access={_access(options.access)}" * (options.access != pool.device.access)
            words += f" granule={options.granule}" * bool(options.granule)
            words += " permanent=yes" * options.permanent + self._label(options.label)
            if is_known(owner) and pool.device.by_address and isinstance(handle, Registration):
                address, nbytes = handle.address, handle.nbytes  # The replay covers the whole object itself.
            place, mode = self._in_block(address, nbytes), options.cache
            if place is None:
                if is_known(owner):  # Even where a monitor keeps the region, it grows only within its owner.
                    place = self._in_object(owner, address, options.memory)
                else:
                    place = self._space.place(address, nbytes, options.memory)
                mode = self._cache_mode(pool, address, nbytes, options)
            words += f" cache={mode}" * (mode != self._context.settings.cache)
            self._held.setdefault(id(handle), _Held([])).names.append(name := self._new_name("h"))
            self._write(f"register {name} {place} {nbytes}{words}{self._comment(request.site)}")

    def _pinned(self, pin: Pin, site: int, options: Options, owner: Owner, pool: str) -> bool:
        """False for a pin that no `pin` step can repeat. It is then written as a permanent registration."""
        if (
            options.memory != "host"
            or options.access != pin._parent.access
            or self._in_block(pin._address, pin._nbytes)
            or (owner._number, pool) in self._pins.values()
        ):
            return False
        place = self._in_object(owner, pin._address, "host")
        self._pins[id(pin)] = owner._number, pool
        self._write(f"pin pinned {place}{pool}{self._label(options.label)}{self._comment(site)}")
        return True

    def ended(self, handle: object, _: int = 0) -> None:
        with self._lock:
            if pin := self._pins.pop(id(handle), None):
                self._start()
                if name := self._objects.get(pin[0]):
                    self._write(f"unpin {name}{pin[1]}")
            elif held := self._held.pop(id(handle), None):
                self._start()
                self._blocks.pop(held.record, None)
                for name in held.names:
                    self._write(f"signal {name}_done" if held.ending == "signal" else f"{held.ending} {name}")
                    self._spare_names[name[0]].append(name)

    def handed_over(self, handle: object, heir: object) -> None:
        with self._lock:
            if held := self._held.pop(id(handle), None):
                self._start()
                for name in held.names:
                    self._write(f"release {name} after={name}_done")
                self._held[id(heir)] = held._replace(ending="signal")

    def allocated(self, block: Handle, alignment: int) -> None:
        with self._lock:
            self._start()
            name = self._new_name("b")
            index = block._ticket & INDEX_MASK
            record = self._tables.records.record(index)
            step, ending = ("empty", "drop") if record.state & AUTOMATIC_BLOCK else ("alloc", "free")
            self._held[id(block)], self._blocks[index] = _Held([name], ending, index), name
            if isinstance(arena := block._parent, BorrowedArena):
                heap = self._held.get(id(arena))  # None if another thread has just closed it.
                options = f" heap={heap.names[0]}" if heap else ""
            else:
                options = "" if arena.name == RUNTIME_NAME else _pool_option(arena.name)
            options += f" alignment={alignment}" * (alignment != 64) + self._label(record.label)
            options += " permanent=yes" * (step == "alloc" and bool(record.state & PERMANENT))
            self._write(f"{step} {name} {block._nbytes}{options}{self._comment(block._site)}")

    def lent(
        self, arena: Any, address: int, nbytes: int, original: Handle | None, own: list[Handle], site: int
    ) -> None:
        with self._lock:
            self._start()
            if held := self._held.get(id(original)):
                source = held.names[0]
            else:  # No pool has this memory, so its kind changes no figure.
                source, place = self._new_name("o"), self._space.place(address, nbytes, "host")
                self._write(f"object {source} {place} {nbytes} like=buffer")
            terms = arena.terms
            if heap := self._held.get(id(arena)):
                self._write(f"extend {heap.names[0]} {source}{self._comment(site)}")
            else:
                name, step = self._new_name("p"), "runtime-heap" if terms.is_runtimes else "heap"
                options = " permanent=yes" * terms.permanent + " align-offsets=yes" * terms.align_offsets
                self._write(f"{step} {name} {source}{options}{self._label(terms.label)}{self._comment(site)}")
                self._held[id(arena)] = _Held([name], "close", proxy=sum(map(id, own[:1])))
            if original in own:  # In the replay, the heap has a registration of its own.
                self.ended(original)

    def _declare(self, name: str) -> None:
        pools = [pool for pool in self._runtime.pools.values() if pool.name.partition(":")[0] == name]
        devices = ",".join(
            f"{_word(pool.device.name)}:{min(pool.device.active_ports, 255)}" for pool in pools
        )
        traits = _traits(pools[0].device) if pools else []
        self._declared.add(name)
        self._write(" ".join(["transport", _word(name), f"devices={devices or 'none'}", *traits]))

    def did(self, action: str, name: str, *numbers: int) -> None:
        with self._lock:
            if action == "load" and name not in self._declared:
                return self._declare(name)
            self._start()
            if action in ("load", "unload"):
                self._write(f"{action} {_word(name)}")
            elif action == "close-module":
                pool, _, port = name.rpartition(":")
                self._write(f"close-module {_pool_word(pool)}:{port}")
            elif action == "invalidate":
                for memory in self._space.memories():
                    for part in self._space.parts(numbers[0], numbers[0] + numbers[1], memory):
                        self._write(f"invalidate {part}{_pool_option(name)}")
            else:
                self._write(" ".join([action, *map(str, numbers)]) + (_pool_option(name) if name else ""))

    def _write_losses(self) -> None:
        """Writes a `drop` for each handle that the program has lost, so that the replay loses it too."""
        gc.collect()
        records = self._tables.records
        handles = [handle for handle in records.handles if handle is not None]
        fates = analyse(handles).fates
        reachable = {id(handle) for handle, fate in zip(handles, fates, strict=True) if fate == "reachable"}
        for key, held in self._held.items():
            if held.ending == "drop":
                continue  # An array is no leak, and has no handle.
            if held.record and records.record(held.record).state & ADDRESS_READ:
                self._write(f"address {held.names[0]}")
            for name in held.names * ((held.proxy or key) not in reachable):
                self._write(f"drop {name}")

    def _write_figures(self) -> None:
        """With a helper thread at work, a program's own figures vary a little from run to run."""
        stats, pools = self._runtime.figures(), self._runtime.pools.values()
        has_helper = self._needs_monitor and any(pool.device.threading != "caller" for pool in pools)
        for figure in _FIGURES:
            if slack := has_helper * stats[figure] * _SLACK_PERCENT // 100:
                self._write(f"expect stat {figure} >= {stats[figure] - slack}  # It was {stats[figure]}.")
                self._write(f"expect stat {figure} <= {stats[figure] + slack}")
            else:
                self._write(f"expect stat {figure} {stats[figure]}")

    def finalizing(self) -> None:
        with self._lock:
            self._start()
            self._write_figures()
            for key in [key for key, held in self._held.items() if held.ending == "signal"]:
                for name in self._held.pop(key).names:  # Teardown waits for these, and they are no leaks.
                    self._write(f"signal {name}_done")
            if self._held:
                self._write_losses()
            self._write("finalize")

    def finalized(self) -> None:
        with self._lock:
            findings = self._context.scope.findings()
            for kind, (nbytes, blocks) in findings.totals().items():
                if blocks:
                    self._write(f"expect leak {kind} {nbytes} blocks={blocks}")
            if any(error.kind == "unmapped-while-held" for error in findings.errors):
                self._write("expect error unmapped-while-held")
            self._file.close()
            self._held.clear()
            self._pins.clear()
