"""`check`, `snapshot`, `track` and `untrack`."""

import contextlib
import pickle
import threading

import pytest
from handmade import Writer, summary

import leakcheck
from leakcheck._analysis import kernel_check
from leakcheck._api import process_ledger
from leakcheck._support import procfs


@pytest.fixture(autouse=True)
def own_ledger(monkeypatch):
    monkeypatch.setattr(process_ledger, "_ledgers", {})
    monkeypatch.setattr("leakcheck._api.tracking._trackers", {})


def test_check_blames_what_its_body_made_on_any_thread():
    leakcheck.track(1, 1, "before")
    with pytest.raises(leakcheck.LeakError, match="leaked 20 bytes in 1 blocks") as caught, leakcheck.check():
        leakcheck.track(2, 300, "balanced")
        leakcheck.untrack(2)
        thread = threading.Thread(target=lambda: leakcheck.track(3, 20, "on a thread"))
        thread.start()
        thread.join()
    assert summary(caught.value.report) == [("possible", 20, 1)]
    assert "test_checks.py:" in str(caught.value)


def test_stacks_are_deep_only_inside_a_check():
    with contextlib.suppress(leakcheck.LeakError), leakcheck.check():
        leakcheck.track(1, 1, "inside")
    leakcheck.track(2, 2, "outside")
    assert [len(leak.stack) for leak in leakcheck.snapshot().leaks] == [12, 1]


def test_checks_nest():
    with pytest.raises(leakcheck.LeakError, match="leaked 3 bytes"), leakcheck.check():
        leakcheck.track(1, 1, "outer")
        with pytest.raises(leakcheck.LeakError, match="leaked 2 bytes"), leakcheck.check():
            leakcheck.track(2, 2, "inner")


def test_a_scope_that_closes_inside_the_body_counts_for_the_bodys_share():
    writer = Writer()
    writer.make(1)
    with pytest.raises(leakcheck.LeakError) as caught, leakcheck.check():
        writer.make(2)
        writer.finalize()
    assert summary(caught.value.report) == [("definite", 2, 1)]


def test_the_bodys_own_exception_wins():
    with pytest.raises(KeyError), leakcheck.check():
        leakcheck.track(1, 1, "abandoned")
        raise KeyError
    assert not process_ledger.current().open_checks


def test_a_snapshot_runs_the_hooks_and_changes_nothing():
    writer = Writer()
    pending = [5]
    writer.ledger.on_snapshot(lambda since: pending and writer.make(pending.pop()))
    assert summary(leakcheck.snapshot()) == summary(leakcheck.snapshot()) == [("definite", 5, 1)]
    assert summary(writer.finalize()) == [("definite", 5, 1)]
    assert leakcheck.snapshot().ok


def test_untracking_twice_raises_and_is_recorded():
    leakcheck.track(4096, 1, "x")
    leakcheck.untrack(4096)
    with pytest.raises(ValueError, match="0x1000 is not tracked"):
        leakcheck.untrack(4096)
    assert [error.kind for error in leakcheck.snapshot().errors] == ["invalid-free"]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ((4096, 9, "again"), ValueError),
        ((-1, 1, "x"), ValueError),
        ((1, -1, "x"), ValueError),
        ((1, 1 << 63, "x"), ValueError),
        ((1.5, 1, "x"), TypeError),
        ((1, 1, None), TypeError),
    ],
)
def test_bad_arguments_to_track_change_nothing(arguments, error):
    leakcheck.track(4096, 1, "x")
    with pytest.raises(error):
        leakcheck.track(*arguments)
    assert summary(leakcheck.snapshot()) == [("possible", 1, 1)]


def test_the_kernel_check_at_exit_waits_for_a_late_unpin(monkeypatch):
    counts = [0, 4096, 4096]
    monkeypatch.setattr(procfs, "pinned_bytes", counts.pop)
    monkeypatch.setattr(procfs, "status_bytes", {"VmPin": 4096}.get)
    assert (kernel_check.unexplained_bytes_at_exit([]), counts) == (0, [])


def test_threads_track_at_once():
    def work(base):
        for address in range(base, base + 2000):
            leakcheck.track(address, 1, "x")
        for address in range(base + 10, base + 2000):
            leakcheck.untrack(address)

    threads = [threading.Thread(target=work, args=(number << 20,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert summary(leakcheck.snapshot()) == [("possible", 40, 40)]


def test_a_leak_error_can_be_sent_back_from_a_worker_process():
    with pytest.raises(leakcheck.LeakError) as caught, leakcheck.check():
        leakcheck.track(4096, 20, "staging")
    received = pickle.loads(pickle.dumps(caught.value))
    assert (str(received), received.report.leaks) == (str(caught.value), caught.value.report.leaks)
