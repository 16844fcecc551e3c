"""`btl.Nixl`, on real NIXL over loopback. The steps are in programs/nixl_steps.py."""

import errno
import importlib.util
import json
import sys

import pytest

from driven import Driven, run_program
from support import ROOT, TESTS, run

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(not importlib.util.find_spec("nixl_cu12"), reason="nixl-cu12 is not installed"),
]


@pytest.fixture(scope="module")
def step():
    with Driven() as process:
        process("from nixl_steps import *")
        yield process


@pytest.mark.parametrize(
    ("source", "target"),
    [("a", "a"), ("a.T", "a"), ("a[::-1, 5:25]", "a[12:]"), ("a[:, :20]", "a[4:20, 3:33]")],
)
def test_elements_move_in_order_both_ways(step, source, target):
    assert step(f"bool(moves_in_order(lambda a: {source}, lambda a: {target}))")


def test_a_list_lands_in_a_block_and_the_owner_is_notified(step):
    assert step("moves_lists_and_blocks()") == (True, [b"landed"])


def test_only_new_regions_are_loaded_and_only_a_replaced_one_reloads(step):
    assert step("counts_after_each_change()") == [(1, 0), (1, 0), (2, 0), (3, 1), (4, 1), (5, 1)]


def test_a_region_is_replaced_by_any_that_overlaps_it(step):
    assert step("replace_by_other_extents()") == (4, 2)


def test_a_description_that_is_known_to_be_old_is_refused(step):
    assert step("use_an_old_description()") == (("TransportError", errno.ESTALE),) * 2


def test_a_description_stays_old_when_its_replacement_is_replaced(step):
    assert step("use_a_description_that_was_replaced_twice()") == [errno.ESTALE] * 3 + [None]


def test_a_closed_transport_loads_nothing_and_learns_of_anothers_reloads(step):
    assert step("reopen_after_another_transport_reloaded()") == (True, True)


def test_peers_that_have_gone_are_forgotten(step):
    kept, status = step("peers_kept_after_many_have_gone()")
    assert kept <= 66 and status == errno.ESTALE


def test_a_stuck_transfer_does_not_keep_the_handles_of_later_ones(step):
    assert step("handles_kept_behind_a_stuck_transfer()") < 15


def test_a_repeated_call_sees_every_change(step):
    assert step("repeat_with_changes()") == ["ValueError", "InvalidReleaseError", "TransportError"]


def test_only_recent_descriptions_are_kept(step):
    assert 0 < step("descriptions_kept()") < 0.1


def test_a_description_of_our_own_memory_must_be_as_we_gave_it(step):
    assert step("claim_access_to_our_own_memory()") == errno.ESTALE


@pytest.mark.parametrize("how", ["drop", "interrupt"])
def test_a_drop_or_ctrl_c_within_a_get_leaves_no_handle_and_uses_no_freed_one(step, how):
    assert step("disturb_a_get_at_each_call(how)", how=how) == ([], 0)


@pytest.mark.parametrize("how", ["ours", "plain", "prepared"])
def test_a_reload_waits_for_the_transfers_with_that_agent_alone(step, how):
    assert step("reload_under_a_transfer(how)", how=how) == (errno.ETIMEDOUT, 2, True)


def test_a_reload_does_not_break_a_transfer_in_the_other_direction(step):
    assert step("reload_under_the_other_sides_transfer()") == (1, True)


def test_an_agent_that_starts_again_under_its_name_is_reloaded(step):
    assert step("restart_the_owner()") == 1


def test_a_transfer_with_a_killed_agent_fails_and_its_successor_is_reached(step):
    step("peer, target = Side(), grid()")
    for seed in (1, 2):
        with Driven() as owner:
            description = owner(
                """
                from nixl_steps import *
                owner, source = Side("mortal"), grid(seed)
                serving = owner.served()
                serving.__enter__()
                owner.describe(source)
                """,
                seed=seed,
            )
            get = "failure(peer.nixl.get, peer.pool.pin(target), description)"
            assert step(f"{get}, int(target[0, 0])", description=description) == (None, seed)
            owner.kill()
        for _ in range(2):
            assert step(get)[:2] in [("TransportError", status) for status in (errno.EIO, errno.EHOSTUNREACH)]
    assert step("peer.runtime.finalize().ok")


def test_an_agent_reaches_its_own_memory(step):
    assert step("moves_within_one_agent()")


def test_memory_that_is_dropped_in_flight_is_not_freed_until_the_transfer_ends(step):
    assert step("drop_the_source_in_flight()") == (False, 0, True)


def test_a_transfer_that_timed_out_still_uses_its_buffer(step):
    assert step("time_out()") == (errno.ETIMEDOUT, (True, True, 3840), 0)


@pytest.mark.parametrize("kind", ["array", "mapped_array", "pooled_array", "pooled_tensor", "shared_tensor"])
def test_memory_that_is_dropped_after_a_timeout_is_not_reused_until_the_transfer_ends(step, kind):
    if "tensor" in kind and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    is_spared, regions_left = step(f"drop_after_a_timeout(new_{kind})")
    # A plain array's deregister has failed by then, and may be left until teardown.
    assert is_spared and (regions_left == 0 or kind == "array")


def test_a_transfer_can_be_awaited(step):
    assert step("await_a_get()")


def test_a_deregister_never_runs_beside_the_callers_own_call(step):
    assert step("overlapping_calls()") == 0


def test_dropping_memory_does_not_wait_for_the_lock(step):
    assert step("drop_while_another_thread_has_the_lock()") == 0


def test_damaged_and_forged_descriptions_never_reach_nixl(step):
    assert step("damaged_descriptions()") == ({"ValueError"}, 0, True)


def test_device_memory_goes_to_nixl_as_vram(step):
    asked, outcome = step("device_memory()")
    assert asked == ("VRAM_SEG", (64, 1))
    assert outcome is None or "NIXL refused this cuda:1 memory" in outcome[2]


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        ("b.nixl.put(b.pool.pin(array[1:]), a.describe(array))", "ValueError", "3680 bytes of elements"),
        ("b.nixl.put(b.pool.pin(array), a.describe(frozen))", "TransportError", "REMOTE_WRITE"),
        ("b.nixl.get(b.pool.pin(frozen), a.describe(array))", "TransportError", "LOCAL_WRITE"),
        ("b.nixl.get(array, a.describe(array))", "TypeError", "a registration or a block, not a ndarray"),
        ("b.nixl.load('text')", "TypeError", "the bytes from Nixl.describe"),
        ("a.nixl.describe(b.pool.pin(array))", "ValueError", "not registered with nixl:0"),
        ("a.nixl.describe([])", "ValueError", "at least one"),
        ("a.nixl.describe(a.pool.pin(grid()))", "InvalidReleaseError", "has ended"),
        ("btl.Nixl('agent')", "TypeError", "needs a nixl_agent"),
        ("btl.Nixl(a.agent).open()", "UnavailableError", "another btl.Nixl is open"),
        ("btl.Nixl(a.agent).describe([])", "TransportError", "is closed"),
    ],
)
def test_misuse_is_named(step, call, kind, words):
    raised, _, message = step(f"misuse(lambda a, b, array, frozen: {call})")
    assert raised == kind and words in message


def test_it_conforms():
    result = run([sys.executable, "-m", "mpool", "conform", "nixl"])
    assert result.returncode == 0 and "nixl conforms: 15 checks passed" in result.stdout, result.stdout


def test_the_example_is_clean_under_leakcheck_in_a_container():
    pytest.importorskip("torch")
    contained = [sys.executable, TESTS / "mpool/programs/in_a_container.py", sys.executable]
    result = run(
        [*contained, "-m", "leakcheck", "-q", "--require-activity=yes", ROOT / "examples/nixl_transfer.py"]
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[-1] == "3 steps arrived both ways; 5 regions loaded, 0 reloads"


@pytest.mark.slow
def test_ten_thousand_transfers_while_other_threads_drop_tensors():
    pytest.importorskip("torch")
    result = run_program("nixl_traffic", 10_000, timeout=1500)
    assert result.returncode == 0, result.stdout + result.stderr
    sides = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert sum(side[kind] for side in sides for kind in ("reused", "fresh", "resized")) == 10_000
    for side in sides:
        assert (side["loads while reused"], side["reloads while reused"]) == (5, 0)
        assert min(side["fresh"], side["resized"], side["reloads"]) > 0
