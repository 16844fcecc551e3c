"""Decides which of the things that the watcher saw are the program's leaks, errors and warnings."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from leakcheck._analysis.findings import HANDLE_LEAK, MAX_EXAMPLES, NO_SYMBOLS, Error, Leak
from leakcheck._ledger import layout
from leakcheck._ledger.columns import Columns, Runs, slots_of
from leakcheck._ledger.stacks import Stack
from leakcheck._support.sizes import counted
from leakcheck._watcher.protocol import Event
from leakcheck._watcher.sites import Sites
from leakcheck._watcher.symbols import Symbols

_BAD_RELEASES = (Event.RELEASED_AGAIN, Event.RELEASED_UNKNOWN)
_LEGAL = (Event.RELEASED_BY_CLOSING, Event.RELEASED_BY_UNMAPPING, Event.RELEASED_LATE)


class _Interface(NamedTuple):
    """The traits that its file in c/interfaces/ gives it."""

    name: str
    noun: str
    allocates: bool
    handle_is_address: bool
    is_handle: bool


class _Incident(NamedTuple):
    event: Event
    repeats: int
    interface: _Interface
    address: int
    nbytes: int
    site: int
    made: int
    released: int

    @property
    def answerable_site(self) -> int:
        """Whoever made a registration answers for it. A bad release is its caller's."""
        is_late = self.interface.is_handle and self.event == Event.RELEASED_LATE
        return self.site if is_late or self.event in _BAD_RELEASES else self.made


class _Origin(NamedTuple):
    site: int
    interface: _Interface
    is_definite: bool


class _Unreleased:
    """What was never released, of one origin."""

    def __init__(self) -> None:
        self.nbytes = self.blocks = 0
        self.losses: dict[_Incident, None] = {}
        self.attached_at: dict[int, None] = {}


def _rows(columns: Columns, runs: Runs, *fields: str) -> Iterator[tuple[int, ...]]:
    """Yields each record's slot and fields."""
    return zip(slots_of(runs), *(columns.column(name, runs) for name in fields), strict=True)


class Judge:
    """Turns what the watcher wrote about one program into findings."""

    def __init__(self, entries: Mapping[str, list[list[Any]]], symbols: Symbols, *, has_ended: bool) -> None:
        """`has_ended` says that the program, or the test, came to its normal end and so will release no more."""
        self._has_ended = has_ended
        self._interfaces = {number: _Interface(*traits) for number, *traits in entries["interface"]}
        self._sites = Sites(entries["native-site"], entries["watcher"][0][0], symbols)
        self._symbols = symbols

    def _incidents(self, columns: Columns) -> dict[int, _Incident]:
        fields = "next", "epoch", "owner", "address", "nbytes", "site", "end_site", "link"
        return {
            slot: _Incident(Event(event), repeats, self._interfaces[owner], -minus_address, *rest)
            for slot, event, repeats, owner, minus_address, *rest in _rows(
                columns, columns.of_kind(layout.FREED_BLOCK), *fields
            )
        }

    def _unreleased(self, columns: Columns, incidents: Mapping[int, _Incident]) -> dict[_Origin, _Unreleased]:
        runs = columns.outstanding()
        parents = set(columns.column("end_site", runs))
        parent_origins = {
            slot: _Origin(site, self._interfaces[owner], loss in incidents)
            for slot, site, owner, loss in _rows(columns, runs, "site", "owner", "link")
            if slot in parents
        }
        groups: dict[_Origin, _Unreleased] = {}
        rows = Counter(row[1:] for row in _rows(columns, runs, "site", "owner", "link", "end_site", "nbytes"))
        for (site, owner, loss, parent, nbytes), count in rows.items():
            if nbytes < 0:
                raise ValueError("a table's records are overwritten")
            origin = parent_origins.get(parent) or _Origin(site, self._interfaces[owner], loss in incidents)
            group = groups.setdefault(origin, _Unreleased())
            group.nbytes += nbytes * count
            if parent in parent_origins:
                group.attached_at[site] = None
            else:
                group.blocks += count
            # An attachment's context is its window's, which says so itself.
            if loss in incidents and not (parent in parent_origins and incidents[loss].event == Event.CLOSED):
                group.losses[incidents[loss]] = None
        return groups

    def _headline(self, seen: _Incident) -> tuple[str, str]:
        """Returns the finding's kind and message."""
        function, interface = self._sites[seen.site].function, seen.interface
        match seen.event:
            case Event.RELEASED_AGAIN | Event.RELEASED_UNKNOWN if interface.allocates:
                return "invalid-free", "Invalid free() / delete / delete[] / realloc()"
            case Event.RELEASED_AGAIN:
                return "invalid-release", f"Invalid release: {function}() of what was already released"
            case Event.RELEASED_UNKNOWN:
                return "invalid-release", f"Invalid release: {function}() of what is not registered"
            case Event.MISMATCHED:
                return "mismatched-free", "Mismatched free() / delete / delete []"
            case Event.FREED:
                return "unmapped-while-held", f"Memory was freed while registered ({interface.name})"
            case Event.UNMAPPED | Event.RELEASED_BY_UNMAPPING:
                return "unmapped-while-held", f"Memory was unmapped while registered ({interface.name})"
            case Event.RELEASED_LATE:
                message = f"{function}() failed, because {interface.name} had already shut down"
                return "released-after-shutdown", message
            case Event.CLOSED | Event.RELEASED_BY_CLOSING:
                message = f"{function}() closed a context while its {interface.noun}s were alive"
                return "closed-while-held", message
        is_maker = seen.event == Event.MAKER_UNLOADED
        library, _ = self._sites[seen.made].native[: 1 + is_maker][-1]
        whose = "that it made" if is_maker else "made through it"
        name = os.path.basename(library.path)
        return "unloaded-while-held", f"{name} was unloaded while registrations {whose} were alive"

    def _related(self, seen: _Incident) -> Iterator[tuple[str, Stack]]:
        stack, interface, what = self._sites.stack, seen.interface, seen.interface.noun
        made, ended = ("alloc'd", "free'd") if interface.allocates else ("made", "released")
        inside = f"Address {seen.address:#x} is 0 bytes inside a {what} of size {seen.nbytes:,}"
        if seen.event == Event.RELEASED_UNKNOWN:
            if interface.handle_is_address:
                yield f"Address {seen.address:#x} is not in a {what}, nor one recently {ended}", ()
        elif seen.event == Event.RELEASED_AGAIN:
            title = f"{inside} {ended}" if interface.handle_is_address else "It was released at"
            yield title, stack(seen.released)
            if seen.made:
                yield f"{what.capitalize()} was {made} at", stack(seen.made)
        elif seen.address:
            yield f"{inside} {made}", stack(seen.made)
        else:
            yield f"A {what} of size {seen.nbytes:,} was {made} at", stack(seen.made)

    def _handle_error(self, seen: _Incident) -> Error:
        function, noun = self._sites[seen.site].function, f"{seen.interface.name} {seen.interface.noun}"
        site, related = seen.site, [("It was freed at", seen.released), ("It was made at", seen.made)]
        match seen.event:
            case Event.RELEASED_AGAIN:
                kind = "invalid-release"
                message = f"Invalid release: {function}() of an {noun} that was already freed"
            case Event.RELEASED_LATE:
                kind, message = "invalid-release", f"Invalid release: {function}() after MPI was finalized"
            case Event.CLOSED:
                kind, message = "active-at-finalize", f"An {noun} was never completed"
                site, related = seen.made, [("It was still active at", seen.site)]
            case _:
                how = "unmapped" if seen.event == Event.UNMAPPED else "freed"
                kind, message = "freed-in-flight", f"A buffer was {how} under an active {noun}"
                related = [("The request was started at", seen.made)]
        stacks = tuple((title, self._sites.stack(at)) for title, at in related if at)
        return Error(kind, message, self._sites.stack(site), seen.repeats, stacks)

    def _handle_leak(self, origin: _Origin, group: _Unreleased) -> Error:
        message = f"{origin.interface.name} {origin.interface.noun} was never freed"
        return Error(HANDLE_LEAK, message, self._sites.stack(origin.site), group.nbytes, is_warning=True)

    def _is_a_librarys_own(self, seen: _Incident) -> bool:
        site = self._sites[seen.answerable_site]
        return site.has_own_handles if seen.interface.is_handle else site.is_a_librarys_own

    def _error(self, seen: _Incident) -> Error:
        if seen.interface.is_handle:
            return self._handle_error(seen)
        stack, related = self._sites.stack(seen.site), tuple(self._related(seen))
        return Error(*self._headline(seen), stack, seen.repeats, related, is_warning=seen.event in _LEGAL)

    def _leak(self, origin: _Origin, group: _Unreleased) -> Leak:
        related = [(self._headline(seen)[1], seen.site) for seen in group.losses]
        related += [("Memory was attached to it at", site) for site in group.attached_at]
        return Leak(
            "definite" if origin.is_definite or self._has_ended else "possible",
            group.nbytes,
            group.blocks,
            self._sites.stack(origin.site),
            origins=(f"{origin.interface.noun} ({origin.interface.name})",),
            related=tuple((title, self._sites.stack(site)) for title, site in related[:MAX_EXAMPLES]),
        )

    def findings(self, columns: Columns) -> tuple[list[Leak], list[Error], list[str]]:
        """Returns the program's leaks, its errors and warnings, and notes about them."""
        incidents = self._incidents(columns)
        unreleased = self._unreleased(columns, incidents)
        handles = {
            origin: unreleased.pop(origin) for origin in list(unreleased) if origin.interface.is_handle
        }
        kept_handles = [
            handles.pop(origin) for origin in list(handles) if self._sites[origin.site].has_own_handles
        ]
        kept = [unreleased.pop(origin) for origin in list(unreleased) if self._sites[origin.site].may_last]
        # A registration that lost its memory or its context and was never released is one finding: the leak.
        # That holds too for a leak that a test was allowed, which is marked permanent and so is not outstanding.
        live = [*columns.of_kind(layout.BLOCK), *columns.of_kind(layout.REGISTRATION)]
        in_leaks = Counter(columns.column("link", live))
        alone = [
            seen._replace(repeats=seen.repeats - in_leaks[slot])
            for slot, seen in incidents.items()
            if seen.event != Event.REFUSED
            and seen.repeats > in_leaks[slot]
            and not self._is_a_librarys_own(seen)
        ]

        for origin, group in (unreleased | handles).items():
            self._sites.expect([origin.site, *group.attached_at, *(seen.site for seen in group.losses)])
        self._sites.expect(site for seen in alone for site in (seen.site, seen.made, seen.released))
        leaks = [self._leak(origin, group) for origin, group in unreleased.items()]
        errors = [self._error(seen) for seen in alone]
        errors += [self._handle_leak(origin, group) for origin, group in handles.items()]
        if self._symbols.failure and (leaks or errors):
            # Without names, neither a suppression nor a baseline can tell which findings these are.
            is_warning = not leaks and all(error.is_warning for error in errors)
            errors.append(Error(NO_SYMBOLS, self._symbols.failure, is_warning=is_warning))
        notes = list(self._symbols.notes)
        if refused := sum(seen.repeats for seen in incidents.values() if seen.event == Event.REFUSED):
            notes.append(
                f"Linux refused {counted(refused, 'call')} to mlock, so a leak of that memory could not be seen. If "
                "RLIMIT_MEMLOCK is the cause, raise it with `ulimit -l`, or with `docker run --ulimit memlock=-1`."
            )
        if kept:
            nbytes, blocks = sum(each.nbytes for each in kept), sum(each.blocks for each in kept)
            notes.append(
                f"Libraries kept {nbytes:,} bytes in {blocks:,} registrations of their own,"
                " which are not counted as leaks."
            )
        if count := sum(each.nbytes for each in kept_handles):
            notes.append(
                f"Libraries kept {counted(count, 'MPI handle')} of their own, which are not counted as leaks."
            )
        return leaks, errors, notes
