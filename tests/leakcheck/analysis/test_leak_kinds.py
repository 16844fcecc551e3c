"""The four kinds, and holder paths, on a ledger of the test's own."""

import collections
import gc
import sys
import threading
import weakref

import numpy as np
import pytest
from handmade import Writer, summary
from hypothesis import given, settings
from hypothesis import strategies as st

from leakcheck._analysis import holders, leak_kinds, reachability
from leakcheck._api.process_ledger import Ledger
from leakcheck._ledger import layout
from leakcheck._support.opaque import Opaque


class Thing:
    pass


@pytest.fixture
def writer():
    return Writer(Ledger())


def test_each_kind(writer):
    writer.make(1)
    writer.make(2, holds=writer.make(3), state=layout.REGISTRATION)
    writer.read_address(writer.make(4))
    kept = writer.make(5)
    writer.free(writer.make(6))
    writer.make(7, state=layout.BLOCK | layout.PERMANENT)
    writer.make(8, state=layout.FREED_BLOCK)
    report = writer.finalize()
    assert summary(report) == [
        ("definite", 1, 1),
        ("definite", 2, 1),
        ("indirect", 3, 1),
        ("possible", 4, 1),
        ("reachable", kept and 5, 1),
    ]
    assert "5 (2 direct, 3 indirect) bytes in 1 blocks are definitely lost" in str(report)
    assert not report.ok


def test_reading_a_registrations_address_does_not_make_it_possible(writer):
    writer.read_address(writer.make(1, state=layout.REGISTRATION))
    assert summary(writer.finalize()) == [("definite", 1, 1)]


def test_native_records_and_those_with_no_handle_are_possible(writer):
    writer.make(1, state=layout.REGISTRATION | layout.NATIVE)
    writer.table.handles[writer.make(2).slot] = None
    assert summary(writer.finalize()) == [("possible", 1, 1), ("possible", 2, 1)]


def test_records_that_share_a_handle_share_its_kind(writer):
    slots = [writer.make(10).slot for _ in range(3)]
    for slot in slots:
        writer.table.handles[slot] = writer.table.handles[slots[0]]
    assert summary(writer.finalize()) == [("definite", 30, 3)]


def test_an_owner_that_points_back_does_not_keep_its_handle(writer):
    owner = Thing()
    owner.array = np.zeros(4)[1:]
    owner.handle = writer.make(1, holds=owner)
    owner.callback = lambda owner=owner: owner
    del owner
    assert summary(writer.finalize()) == [("definite", 1, 1)]


def test_a_view_keeps_its_block_and_a_lost_view_does_not(writer):
    class Lease(bytearray):
        pass

    def view_of(block):
        lease = Lease(8)
        lease.block = block
        return memoryview(np.frombuffer(lease, "u1")[2:])

    view = view_of(writer.make(1))
    writer.make(2, holds=view_of(writer.make(3)))
    report = writer.finalize()
    assert summary(report) == [("definite", 2, 1), ("indirect", 3, 1), ("reachable", 1, 1)]
    assert report.leaks[0].holders[0].endswith("> view")
    del view


def test_garbage_holds_nothing_and_is_collected_only_when_needed(writer, monkeypatch):
    collections_run = []
    monkeypatch.setattr(gc, "collect", lambda collect=gc.collect: collections_run.append(collect()))
    writer.make(1)
    writer.scope.judge()
    assert not collections_run
    cycle = [writer.make(2)]
    cycle.append(cycle)
    del cycle
    assert summary(writer.finalize()) == [("definite", 1, 1), ("definite", 2, 1)]


def test_what_a_finalizer_frees_during_collection_is_no_leak(writer):
    class Careful:
        def __del__(self):
            writer.free(self.handle)

    careful = Careful()
    careful.handle, careful.cycle = writer.make(1), careful
    del careful
    assert writer.finalize().ok


def test_what_is_freed_while_we_look_is_no_leak(writer, monkeypatch):
    kept = writer.make(1)
    monkeypatch.setattr(gc, "collect", lambda: monkeypatch.setattr(leak_kinds, "analyse", free_meanwhile))

    def free_meanwhile(handles):
        writer.free(kept)
        return reachability.analyse(handles)

    assert writer.finalize().ok


def test_a_lost_handle_of_another_scope_does_not_make_a_block_reachable(writer):
    other = Writer(writer.ledger)
    other.make(1, holds=writer.make(2))
    assert summary(writer.finalize()) == [("indirect", 2, 1)]
    assert summary(other.finalize()) == [("definite", 1, 1)]


def test_a_walk_that_is_cut_short_errs_towards_reachable(writer, monkeypatch):
    monkeypatch.setattr(reachability, "_SPARE_OBJECTS", 0)
    chain = writer.make(1)
    for _ in range(100):
        chain = [chain]
    writer.make(2, holds=chain)
    del chain
    assert summary(writer.finalize()) == [("definite", 2, 1), ("reachable", 1, 1)]


def test_the_walk_does_not_enter_opaque_objects():
    class Machinery(Opaque):
        pass

    machinery, inside = Machinery(), Thing()
    machinery.inside = inside
    assert reachability.Graph().under([[machinery, inside, sys, Thing]]) == [inside]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 7), st.integers(0, 7)), max_size=10),
    st.sets(st.integers(0, 7), max_size=2),
)
def test_any_graph_of_handles_agrees_with_a_plain_search(edges, roots):
    def under(starts):
        found = set()
        while new := {end for start, end in edges if start in starts | found} - found:
            found |= new
        return found

    handles = [[] for _ in range(8)]
    for start, end in edges:
        handles[start].append(handles[end])
    number = {id(handle): index for index, handle in enumerate(handles)}
    table, kept = list(handles), [handles[root] for root in roots]
    fates, lost_through = reachability.analyse(handles)
    del table, kept

    assert {index for index, fate in enumerate(fates) if fate == "reachable"} == roots | under(roots)
    lost = set(range(8)) - roots - under(roots)
    heads = lost - {number[key] for key in lost_through}
    assert all(head not in under({other}) for head in heads for other in heads - {head})
    for key, head in lost_through.items():
        assert number[head] in heads
        assert number[key] in under({number[head]})


class Slotted:
    __slots__ = ("field",)


class Hostile(dict):
    def _refuse(self, *arguments):
        raise AssertionError("the program's code ran")

    __repr__ = __iter__ = __getattribute__ = __eq__ = items = _refuse
    __hash__ = object.__hash__


def _with(thing, **attributes):
    for name, value in attributes.items():
        setattr(thing, name, value)
    return thing


def _raised(handle):
    try:
        raise ValueError
    except ValueError as error:
        return error


HOLDERS = {
    "['w']": lambda handle: {"w": handle},
    "[1][(2, 'k')]": lambda handle: [0, {(2, "k"): handle}],
    ".a.b[0]": lambda handle: _with(Thing(), a=_with(Thing(), b=collections.deque([handle]))),
    ".field": lambda handle: _with(Slotted(), field=handle),
    ".__closure__[0].cell_contents": lambda handle: lambda: handle,
    ".shared": lambda handle: type("Class", (), {"shared": handle}),
    "[<Hostile>]['k']": lambda handle: {Hostile(): Hostile(k=handle)},
    ".__traceback__.tb_frame.<Handle>": _raised,
}


@pytest.mark.parametrize("path", HOLDERS)
def test_holder_paths_read_as_python(writer, monkeypatch, path):
    monkeypatch.setitem(vars(sys.modules["__main__"]), "cache", HOLDERS[path](writer.make(1)))
    assert writer.finalize().leaks[0].holders == (f"__main__.cache{path}",)


def test_a_holder_on_another_thread_is_named(writer):
    made, done = threading.Event(), threading.Event()

    def worker():
        in_flight = writer.make(1)
        made.set()
        done.wait(30)
        return in_flight

    thread = threading.Thread(target=worker)
    thread.start()
    made.wait(30)
    (leak,) = writer.finalize().leaks
    done.set()
    thread.join()
    assert leak.holders[0].endswith("worker> in_flight")


def test_out_of_time_the_kind_stands_and_the_path_is_left_out(writer, monkeypatch):
    monkeypatch.setattr(holders, "BUDGET_SECONDS", 0)
    kept = [[writer.make(1)]]
    (leak,) = writer.finalize().leaks
    assert (leak.kind, leak.holders, len(kept)) == ("reachable", (), 1)


def test_a_large_holder_is_gone_through_a_few_times_not_once_a_handle(writer, monkeypatch):
    visits = []
    under = reachability.Graph.under
    monkeypatch.setattr(reachability.Graph, "under", lambda *given: visits.append(1) or under(*given))
    monkeypatch.setattr(holders, "_program_roots", lambda: [("kept", kept)])
    kept = [writer.make(1, site=writer.ledger.named_site("f", "a.py", index % 10)) for index in range(3000)]
    leaks = writer.finalize().leaks
    assert sorted(int(leak.holders[0][5:-1]) % 10 for leak in leaks) == list(range(10))
    assert len(visits) < 10


@pytest.mark.untraced
def test_looking_at_locals_does_not_keep_them_alive(writer):
    thing, kept = Thing(), writer.make(1)
    alive = weakref.ref(thing)
    writer.scope.judge()
    del thing, kept
    assert alive() is None
