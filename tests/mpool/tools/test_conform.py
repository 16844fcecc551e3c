"""`mpool conform`: sound transports pass, and each broken one has its fault named."""

import re

import pytest

from support import TESTS

pytestmark = pytest.mark.extended

HELPERS = {"PYTHONPATH": str(TESTS / "mpool/tools/helpers")}


def failures(result):
    """The reason for each check that failed."""
    assert "Traceback" not in result.stderr, result.stderr
    found = dict(re.findall(r"^(.+?) +FAIL +(.*)$", result.stdout, re.M))
    assert result.returncode == bool(found), result.stdout + result.stderr
    return found


@pytest.mark.parametrize("transport", ["uring", "mlock"])
def test_a_sound_transport_passes(mpool, transport):
    result = mpool("conform", transport)
    assert failures(result) == {}
    assert result.stdout.count(" PASS ") >= 13
    assert "the kernel's count rose" in result.stdout
    assert "no active port" not in result.stderr


@pytest.mark.slow
def test_a_sound_library_passes_and_is_unmapped(mpool, faulty_library):
    result = mpool("conform", faulty_library)
    assert failures(result) == {}
    assert re.search("library unmapped +PASS", result.stdout)


@pytest.mark.slow
def test_a_sound_object_that_pins_nothing_passes(mpool):
    assert failures(mpool("conform", "python_transports:sound", env=HELPERS)) == {}


@pytest.mark.parametrize(
    "name", ["sound_by_address", pytest.param("sound_simulated", marks=pytest.mark.slow)]
)
def test_a_sound_device_that_finds_regions_by_address_passes(mpool, name):
    result = mpool("conform", f"python_transports:{name}", env=HELPERS)
    assert failures(result) == {}
    assert re.search("trait: by_address +PASS", result.stdout)


def test_the_warning_of_no_active_port_has_a_remedy(mpool):
    result = mpool("conform", "python_transports:sound_without_a_port", env=HELPERS)
    assert failures(result) == {}
    (warning,) = result.stderr.splitlines()
    assert warning.startswith("mpool conform: warning: sim has no active port")
    assert "Bring a port up" in warning and "active_ports of 1 or more" in warning


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("fault", "check", "says", "is_alone"),
    [
        ("claims-overlap", "trait: overlap", "unpinned pages that an overlapping region still holds", True),
        ("hides-errors", "error returns", "reported success", True),
        ("opens-once", "reopening", "after a close", True),
        ("stays-mapped", "library unmapped", "stays mapped after dlclose", True),
        ("crashes-in-deregister", "balance", "crashed with SIGSEGV", False),
        slow("leaks-a-descriptor", "reopening", "leaves 1 descriptor open", True),
        slow("leaves-a-thread", "threads left running", "1 thread still running after close", False),
        slow("never-unpins", "memory left pinned", "64 KiB is still pinned", False),
    ],
)
def test_the_fault_of_a_native_transport_is_named(mpool, faulty_library, fault, check, says, is_alone):
    found = failures(mpool("conform", faulty_library, "--options", fault))
    assert says in found[check]
    assert len(found) == 1 or not is_alone


@pytest.mark.slow
def test_a_hang_fails_its_check(mpool, faulty_library):
    found = failures(mpool("conform", faulty_library, "--options=hangs-in-register", "--timeout=1"))
    assert found["balance"] == "it hung for 1 s"


@pytest.mark.parametrize(
    ("name", "check", "says"),
    [
        ("never_frees_a_slot", "balance", "deregister does not give back what register took"),
        slow("wrong_error_when_full", "trait: max_regions", "must raise ExhaustedError"),
        slow("coarser_than_declared", "trait: alignment", "64 B at an odd multiple"),
        slow("smaller_than_declared", "trait: max_region_bytes", "though max_region_bytes is None"),
        slow("refuses_declared_access", "trait: access", "REMOTE_READ, which it declares"),
        slow("neighbours_collide", "trait: by_address", "the bytes that follow a region"),
        slow("frees_on_the_main_thread_only", "trait: by_address", "the thread that frees its memory"),
        slow("main_thread_only", "trait: threading", "on another thread"),
    ],
)
def test_the_fault_of_a_python_transport_is_named(mpool, name, check, says):
    assert says in failures(mpool("conform", f"python_transports:{name}", env=HELPERS))[check]


@pytest.mark.parametrize(
    ("transport", "says"),
    [
        ("urng", "Did you mean 'uring'?"),
        ("./missing.so", "No such file"),
        ("os:sep", "not a btl.Component"),
        ("./mine.py:Transport", "write module:object"),
        ("mlock --options=x", "is for a native transport"),
    ],
)
@pytest.mark.slow
def test_what_cannot_be_loaded_is_not_judged(mpool, transport, says):
    result = mpool("conform", *transport.split())
    assert (result.returncode, result.stdout, says in result.stderr) == (2, "", True)
