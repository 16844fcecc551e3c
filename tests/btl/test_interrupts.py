"""Ctrl-C during a C call is raised as the call returns. What the call did must be undone."""

import pytest

from support import TESTS, compile_c, run_python

PROGRAM = """
    import btl, btl._verbs, ctypes, signal, sys
    signal.signal(signal.SIGINT, signal.default_int_handler)
    path, library = sys.argv[1], ctypes.CDLL(sys.argv[1])
    try:
        eval(sys.argv[2]).register(btl.Request(4096, 4096, btl.Access.ALL))
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    output = tmp_path_factory.mktemp("interrupting") / "interrupting.so"
    return compile_c(TESTS / "btl/native/interrupting.c", output, "-shared", "-fPIC")


@pytest.mark.parametrize(
    ("device", "call", "calls"),
    [
        ("btl.from_library(path).open()[0]", "open", "open close"),
        ("btl.from_library(path).open()[0]", "reg", "open reg dereg"),
        ("btl.from_status_functions('c', library.pin, library.unpin).open()[0]", "reg", "reg dereg"),
        ("btl._verbs.VerbsDevice('verbs', 0)", "reg", "reg dereg"),
    ],
)
def test_an_interrupted_call_is_undone(library, device, call, calls):
    result = run_python(PROGRAM, library, device, env={"INTERRUPT": call, "BTL_VERBS_LIBRARY": str(library)})
    assert (result.stdout, result.stderr) == (f"{calls} interrupted\n", "")
