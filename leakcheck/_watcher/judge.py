"""Decides which of the things that the watcher saw are the program's leaks and errors."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from leakcheck._analysis.findings import Error, Leak
from leakcheck._analysis.leak_kinds import Verdict
from leakcheck._ledger import layout
from leakcheck._ledger.columns import Columns
from leakcheck._ledger.stacks import Frame, Stack
from leakcheck._watcher.protocol import Event
from leakcheck._watcher.symbols import Library, Symbols

# What these register by their own calls is theirs: caches, bounce buffers and queues. MPI's bindings for other
# languages (libmpi_mpifh, libmpifort, mpi4py) are not here, since they call on the program's behalf. A wheel
# adds a hash to the names of the libraries that it bundles.
_MIDDLEWARE = re.compile(
    r"(lib(mpi|mpich|mpi_abi|mpi_cray|mpi_gnu_\d+|mpi_ibm|open-pal|open-rte|pmix|mca_\w+|oshmem|hcoll|ucc(_\w+)?"
    r"|uc[mpst](_\w+)?|fabric|\w+-fi|psm2|psm_infinipath|rdmacm|ibverbs)|mca_\w+)(-[0-9a-f]{8})*\.so(\.\d+)*"
)
_FOREIGN_CALL_GLUE = re.compile(r"libffi[-.]|_ctypes\.|_cffi_backend\.")
_FIELDS = ("next", "epoch", "owner", "address", "nbytes", "site", "end_site", "link")


class _Site(NamedTuple):
    function: str
    native: list[tuple[Library, int]]  # The called function's own frame, and then its callers'.
    python: Stack

    @property
    def is_middleware(self) -> bool:
        return any(_MIDDLEWARE.fullmatch(os.path.basename(library.path)) for library, _ in self.native[1:2])


class _Incident(NamedTuple):
    event: Event
    repeats: int
    interface: str
    address: int
    nbytes: int
    site: int
    made: int
    released: int


def _site(function: str, native: list[list[Any]], python: list[list[Any]]) -> _Site:
    if not native:
        raise ValueError("a call site has no frames")
    places = [
        (Library(path and os.path.normpath(path), modified), offset) for path, modified, offset in native
    ]
    # A profiling layer, or a binding, reaches the same function under its other name.
    return _Site(re.sub("^PMPI_", "MPI_", function), places, tuple(Frame(*frame) for frame in python))


class Judge:
    """Turns what the watcher wrote about one program into findings."""

    def __init__(self, entries: Mapping[str, list[list[Any]]], symbols: Symbols) -> None:
        self._depth = max(entries["watcher"][0][0], 1)
        self._interfaces: dict[int, str] = dict(entries["name"])
        self._sites = {number: _site(*fields) for number, *fields in entries["native-site"]}
        self._symbols = symbols

    def _callers(self, site: _Site) -> Iterator[Frame]:
        for library, offset in site.native[1:]:
            if not (site.python and _FOREIGN_CALL_GLUE.match(os.path.basename(library.path))):
                for frame in self._symbols.frames(library, offset):
                    yield frame
                    if frame.function == "main":
                        return

    def _stack(self, number: int) -> Stack:
        if not number:
            return ()
        site = self._sites[number]
        library, offset = site.native[0]
        # However deep an extension's own calls go, the Python line keeps a place.
        callers = islice(self._callers(site), max(self._depth - 1 - bool(site.python), 0))
        return (Frame(site.function, "", 0, library.path, offset), *callers, *site.python)[: self._depth]

    def _incidents(self, columns: Columns) -> Iterator[_Incident]:
        runs = columns.of_kind(layout.FREED_BLOCK)
        for event, repeats, owner, *rest in zip(
            *(columns.column(name, runs) for name in _FIELDS), strict=True
        ):
            incident = _Incident(Event(event), repeats, self._interfaces[owner], *rest)
            # Whoever made a registration answers for it. A bad release is its caller's.
            is_release = event in (Event.RELEASED_AGAIN, Event.RELEASED_UNKNOWN)
            if repeats > 0 and not self._sites[incident.site if is_release else incident.made].is_middleware:
                yield incident

    def _headline(self, seen: _Incident) -> tuple[str, str]:
        """Returns the error's kind and message."""
        function, is_mpi = self._sites[seen.site].function, seen.interface == "MPI"
        match seen.event:
            case Event.RELEASED_AGAIN | Event.RELEASED_UNKNOWN if is_mpi:
                return "invalid-free", "Invalid free() / delete / delete[] / realloc()"
            case Event.RELEASED_AGAIN:
                return "invalid-release", f"Invalid release: {function}() of what was already released"
            case Event.RELEASED_UNKNOWN:
                return "invalid-release", f"Invalid release: {function}() of what is not registered"
            case Event.FREED if is_mpi:
                return "mismatched-free", "Mismatched free() / delete / delete []"
            case Event.FREED:
                return "unmapped-while-held", f"Memory was freed while registered ({seen.interface})"
            case Event.UNMAPPED:
                return "unmapped-while-held", f"Memory was unmapped while registered ({seen.interface})"
            case Event.CLOSED if is_mpi:
                return "closed-while-held", "MPI was finalized while memory from MPI_Alloc_mem was alive"
            case Event.CLOSED:
                return (
                    "closed-while-held",
                    f"{function}() closed a context while its registrations were alive",
                )
        is_maker = seen.event == Event.MAKER_UNLOADED
        library, _ = self._sites[seen.made].native[: 1 + is_maker][-1]
        whose = "that it made" if is_maker else "made through it"
        name = os.path.basename(library.path)
        return "unloaded-while-held", f"{name} was unloaded while registrations {whose} were alive"

    def _related(self, seen: _Incident) -> Iterator[tuple[str, Stack]]:
        is_mpi = seen.interface == "MPI"
        what, made, ended = ("block", "alloc'd", "free'd") if is_mpi else ("registration", "made", "released")
        is_address = seen.interface in ("MPI", "mlock")  # The others' releases name a handle.
        if seen.event == Event.RELEASED_UNKNOWN:
            if is_address:
                yield f"Address {seen.address:#x} is not in a {what}, nor one recently {ended}", ()
        elif seen.event == Event.RELEASED_AGAIN:
            start = f"Address {seen.address:#x} is 0 bytes inside a {what} of size {seen.nbytes:,} {ended}"
            yield start if is_address else "It was released at", self._stack(seen.released)
            if seen.made:
                yield f"{what.capitalize()} was {made} at", self._stack(seen.made)
        elif seen.address:
            start = f"Address {seen.address:#x} is 0 bytes inside a {what} of size {seen.nbytes:,} {made}"
            yield start, self._stack(seen.made)
        else:
            yield f"A {what} of size {seen.nbytes:,} was {made} at", self._stack(seen.made)

    def findings(
        self, outstanding: Sequence[Verdict], all_columns: Sequence[Columns]
    ) -> tuple[list[Leak], list[Error], list[str]]:
        """Returns the program's leaks, its errors, and notes about them."""
        lost = [verdict for verdict in outstanding if not self._sites[verdict.site].is_middleware]
        incidents = [incident for columns in all_columns for incident in self._incidents(columns)]
        shown = {verdict.site for verdict in lost}.union(*(incident[-3:] for incident in incidents)) - {0}
        self._symbols.expect(place for number in shown for place in self._sites[number].native[1:])

        leaks = [verdict.leak({verdict.site: self._stack(verdict.site)}) for verdict in lost]
        errors = [
            Error(*self._headline(seen), self._stack(seen.site), seen.repeats, tuple(self._related(seen)))
            for seen in incidents
        ]
        notes = list(self._symbols.notes)
        if kept := [verdict for verdict in outstanding if self._sites[verdict.site].is_middleware]:
            nbytes, blocks = sum(each.nbytes for each in kept), sum(each.blocks for each in kept)
            notes.append(
                f"MPI and fabric libraries kept {nbytes:,} bytes in {blocks:,} registrations of their own,"
                " which are not counted as leaks."
            )
        return leaks, errors, notes
