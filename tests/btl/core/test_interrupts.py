"""Ctrl-C during a C call is raised as the call returns. What the call did must be undone."""

import pytest

from driven import run_program
from support import TESTS, compile_c


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    output = tmp_path_factory.mktemp("interrupting") / "interrupting.so"
    return compile_c(TESTS / "btl/native/interrupting.c", output, "-shared", "-fPIC")


@pytest.mark.parametrize(
    ("device", "call", "calls"),
    [
        ("library", "open", "open close"),
        ("library", "reg", "open reg dereg"),
        ("functions", "reg", "reg dereg"),
        ("verbs", "reg", "reg dereg"),
    ],
)
def test_an_interrupted_call_is_undone(library, device, call, calls):
    result = run_program(
        "interrupted_register", library, device, env={"INTERRUPT": call, "BTL_VERBS_LIBRARY": str(library)}
    )
    assert (result.stdout, result.stderr) == (f"{calls} interrupted\n", "")


def test_a_signal_never_leaves_a_lock_held():
    result = run_program("interrupted_lock", timeout=30)
    assert (result.stdout, result.stderr) == ("0\n", "")
