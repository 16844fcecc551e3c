"""A daemon closes every descriptor, and opens its own files under the same numbers."""

import pytest

from driven import LOOPBACK, run_program


def check(user, files, refusals, **env):
    result = run_program("daemon", user, f"own_{files}", env=LOOPBACK | env, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.count("the program has closed") == refusals


@pytest.mark.parametrize(
    ("user", "files", "refusals"),
    [
        ("uring", "files", 3),
        ("uring", "rings", 3),
        ("idle_uring", "rings", 0),
        ("name_server", "sockets", 0),
        ("shared_block", "files", 1),
    ],
)
def test_the_programs_files_are_left_alone(user, files, refusals):
    check(user, files, refusals)


def test_by_verbs(adapter):
    check("verbs", "files", 1, **adapter)


def test_by_a_domain(newest_libfabric):
    """From libfabric 2, a tcp domain keeps three descriptors, and closes their numbers."""
    check("ofi", "files", 2, BTL_OFI_LIBRARY=newest_libfabric)


def test_by_ucx(libucp):
    check("ucx", "files", 1)


def test_by_an_endpoint(libfabric):
    check("endpoint", "eventfds", 1)


def test_by_a_recording(tmp_path):
    check("recording", "files", 1, MPOOL_RECORD=str(tmp_path / "run.scn"))
