"""A transport with a lock of its own. Each case could hang, so it runs in a child."""

import threading

import pytest

import btl

LEVELS = ["caller", "serialized", "concurrent"]


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("names_its_lock", ["no", "yes"])
def test_dropping_an_array_cannot_deadlock_and_its_memory_waits(program, level, names_its_lock):
    program("own_lock", "drop_beside_a_sender", "numpy", level, names_its_lock)


@pytest.mark.extended
@pytest.mark.parametrize(("level", "names_its_lock"), [("concurrent", "no"), ("caller", "yes")])
def test_dropping_a_tensor_cannot_deadlock(program, level, names_its_lock):
    pytest.importorskip("torch")
    program("own_lock", "drop_beside_a_sender", "torch", level, names_its_lock)


def test_a_cycle_ends_in_an_error_that_names_both_threads(program):
    message = program("own_lock", "a_cycle").stdout
    assert all(words in message for words in ("'sender'", "'releaser'", "lock="))


@pytest.mark.parametrize(
    "case",
    [
        "the_lock_is_held_around_every_call",
        "concurrent_calls_run_side_by_side",
        "drop_on_a_thread_that_threading_does_not_know",
        "a_pin_ends_under_a_plain_lock",
        "a_batch_waits_for_its_own_regions_only",
        "a_cycle_on_a_concurrent_device",
        "a_callback_does_not_wait_for_its_own_deregister",
        "a_flush_does_not_wait_for_later_regions",
    ],
)
def test_case(program, case):
    program("own_lock", case)


@pytest.mark.extended
@pytest.mark.parametrize("rounds", [20_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("level", "names_its_lock"), [("concurrent", "no"), ("serialized", "yes")])
def test_three_threads_register_and_drop_tensors_under_the_lock(program, level, names_its_lock, rounds):
    pytest.importorskip("torch")
    program("own_lock", "three_threads", level, names_its_lock, rounds, timeout=900)


@pytest.mark.parametrize("lock", [threading.Lock(), "mine"])
def test_a_lock_must_be_reentrant(lock):
    with pytest.raises(ValueError, match="lock must be a reentrant lock"):
        btl.from_functions("mine", id, id, lock=lock)
