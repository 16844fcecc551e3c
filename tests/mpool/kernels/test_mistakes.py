"""A kernel that misuses the lock, or mixes two kinds of word, does not build."""

import json
import sys

import pytest

from support import TESTS, run

LOCK_MISTAKES = {
    "held_at_the_end": "lock_held_at_the_end returns with the lock held",
    "held_on_one_path": "lock_held_on_one_path returns with the lock held",
    "taken_by_a_callee": "lock_taken_by_a_callee returns with the lock held",
    "taken_twice": "calls take with the lock held",
    "dropped_while_free": "pause calls unlock with the lock free",
    "taken_by_one_operand": "goes on from only some of these branches with the lock held",
    "held_round_a_loop": "goes round a loop with the lock held",
    "held_after_a_break": "returns with the lock held",
    "held_while_running_python": "append_int calls require_no_lock with the lock held",
    "left_to_python": "must leave the lock as it found it",
}
WORD_MISTAKES = {
    "index_as_hold": "(RegionIndex)",
    "index_as_object": "(RegionIndex)",
    "object_as_index": "(Object)",
    "int_as_hold": "(int64)",
    "positive_literal_as_hold": "(Literal[int](4))",
    "hold_as_int": "No conversion from Hold to int64",
    "ticket_returned_as_hold": "No conversion from Ticket to Hold",
    "compared": "eq(Hold, Ticket)",
    "in_arithmetic": "rshift(Hold, ",
    "in_one_variable": "Cannot unify",
    "in_the_wrong_field": "Cannot cast Ticket to Hold",
    "converted_directly": "(Ticket)",
    "hold_as_address": "Cannot cast Hold to int64",
}


@pytest.fixture(scope="module")
def outcomes():
    result = run([sys.executable, TESTS / "mpool/programs/mistaken_kernels.py"], env={"NUMBA_OPT": "0"})
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_correct_kernels_pass(outcomes):
    assert [name for name, error in outcomes.items() if not error] == ["lock_used_well", "words_used_well"]


@pytest.mark.parametrize("mistake", LOCK_MISTAKES)
def test_a_misused_lock(outcomes, mistake):
    assert outcomes[f"lock_{mistake}"].endswith(LOCK_MISTAKES[mistake])


@pytest.mark.parametrize("mistake", WORD_MISTAKES)
def test_mixed_words(outcomes, mistake):
    assert WORD_MISTAKES[mistake] in outcomes[f"words_{mistake}"]
