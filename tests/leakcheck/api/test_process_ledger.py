"""Record tables, sites and scopes, and the ledger as a library."""

import os
import pty
import subprocess
import sys
import threading

import pytest
from handmade import Writer, summary
from sources import program

from leakcheck._api.process_ledger import Ledger
from leakcheck._ledger import layout
from support import run_python


def test_a_table_grows_in_place_and_keeps_its_records():
    writer = Writer(Ledger())
    address, handles = writer.table.address, writer.table.handles
    for _ in range(5000):
        writer.make(2)
    assert (writer.table.address, writer.table.handles is handles) == (address, True)
    assert len(handles) >= writer.table.header.limit > 5000
    assert summary(writer.finalize()) == [("definite", 10000, 5000)]


def test_a_record_is_judged_once():
    writer = Writer(Ledger())
    slot = writer.make(1).slot
    writer.scope.judge()
    assert writer.table.record(slot).state == layout.BLOCK | layout.JUDGED
    assert summary(writer.finalize()) == [("definite", 1, 1)]


def test_closed_scopes_leave_nothing_and_never_share_a_number_with_an_open_one():
    ledger = Ledger()
    lasting = ledger.open_scope()
    for _ in range(33_000):
        scope = ledger.open_scope()
        assert scope.owner("pool") != lasting.owner("pool")
        assert scope.owner("pool") < 1 << 31
        scope.close()
    assert list(ledger.scopes.values()) == [ledger.process_scope, lasting]


def test_sites_are_names_and_are_interned():
    ledger = Ledger()
    sites = {ledger.site(sys._getframe(), 2) for _ in range(3)}
    (site,) = sites
    assert len(ledger.stack(site)) == 2
    assert ledger.stack(site)[0].function.startswith("test_sites_are_names_and_are_interned")
    assert ledger.stack(site)[0].file == __file__
    assert ledger.site(None, 1) != 0


def test_a_dictated_site_is_per_thread_nests_and_takes_bounded_memory():
    ledger = Ledger()
    table = ledger.open_table()
    elsewhere = []
    for line in range(1, 100):
        with ledger.overridden_site("alloc", "a.scn", line):
            with ledger.overridden_site("free", "a.scn", 1):
                pass
            assert ledger.stack(ledger.site(sys._getframe(), 5))[0][:3] == ("alloc", "a.scn", line)
    assert len(ledger.names.stacks) == 2
    with ledger.overridden_site("alloc", "a.scn", 1):
        assert table.header.sites_overridden
        assert ledger.open_table().header.sites_overridden
        thread = threading.Thread(target=lambda: elsewhere.append(ledger.site(sys._getframe(), 1)))
        thread.start()
        thread.join()
    assert ledger.stack(elsewhere[0])[0].file == __file__
    assert not table.header.sites_overridden


def test_errors_are_counted_by_context_in_bounded_memory():
    ledger = Ledger()
    scope = ledger.open_scope()
    here, freed, made = (ledger.named_site(name, "a.py", 7) for name in ("again", "first", "make"))
    for _ in range(3):
        text = scope.error(
            "invalid-free", "Bad", site=here, detail=" Address 0x1 is gone", freed=freed, allocated=made
        )
    assert text.splitlines() == [
        "Bad",
        "   at 0x0: again (a.py:7)",
        " Address 0x1 is gone",
        "   at 0x0: first (a.py:7)",
        " Block was alloc'd at",
        "   at 0x0: make (a.py:7)",
    ]
    for number in range(1500):
        scope.error("invalid-free", f"Bad {number}", site=here)
    errors = scope.close().errors
    assert (errors[0].count, len(errors), sum(error.count for error in errors)) == (3, 1001, 1503)


def test_a_note_leaves_a_report_ok_and_a_failure_does_not():
    ledger = Ledger()
    noted, failed = ledger.open_scope(), ledger.open_scope()
    noted.note("a note")
    failed.failure("deregister failed")
    assert (noted.close().ok, noted.close().notes) == (True, ["a note"])
    assert [error.kind for error in failed.close().errors] == ["teardown-failure"]
    assert not failed.close().ok


LEAK = "import leakcheck; leakcheck.track(4096, 100, 'mine')"


def test_as_a_library_it_reports_at_exit_and_leaves_the_status_alone():
    result = run_python(LEAK)
    assert result.returncode == 0
    assert "100 bytes in 1 blocks are possibly lost in loss record 1 of 1" in result.stderr
    assert "\x1b" not in result.stderr


def test_the_report_is_coloured_on_a_terminal():
    ours, theirs = pty.openpty()
    environment = {"TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-c", LEAK.replace("mine", "[red]x")], stderr=theirs, env=environment, timeout=60
    )
    os.close(theirs)
    output = os.read(ours, 1 << 16).decode()
    os.close(ours)
    assert "\x1b[1;33m100 bytes in 1 blocks are possibly lost" in output
    assert "([red]x)" in output


def test_the_programs_exit_handlers_run_before_the_verdict():
    result = run_python("""
        import atexit, leakcheck
        atexit.register(leakcheck.untrack, 4096)
        leakcheck.track(4096, 100, "mine")
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_small_address_space_gives_a_small_table_and_then_a_clear_error():
    result = run_python(program("fills_the_ledger.py"))
    assert "the leak ledger is full" in result.stdout, result.stderr


@pytest.mark.untraced
def test_a_clean_scope_imports_nothing_heavy():
    loaded = run_python("""
        import sys
        from leakcheck._api.process_ledger import current
        current().open_table()
        scope = current().open_scope()
        scope.judge()
        assert scope.close().ok
        print(*sys.modules)
    """).stdout.split()
    assert "leakcheck" in loaded
    assert not {"numpy", "rich", "json", "subprocess", "inspect", "leakcheck._command"} & set(loaded)
