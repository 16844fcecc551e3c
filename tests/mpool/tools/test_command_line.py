"""What every `mpool` subcommand does about its arguments, its environment and its streams."""

import sys

import pytest

from support import run

COMMANDS = ["replay s.scn", "explore s.scn", "conform mlock", "info mlock"]


def shell(mpool, line, **env):
    """With Python's usual buffering, under which a failed write shows only at exit."""
    mpool.write("s.scn", "init")
    command = ["sh", "-c", f'"$0" -m mpool {line}', sys.executable]
    return run(command, cwd=mpool.folder, env={"PYTHONUNBUFFERED": "", **env})


@pytest.mark.parametrize("command", COMMANDS)
def test_a_bad_setting_in_the_environment_is_named(mpool, command):
    result = shell(mpool, command, MPOOL_MAX_BYTES="lots")
    assert result.returncode == 2
    assert result.stderr.startswith(f"mpool {command.split()[0]}: MPOOL_MAX_BYTES must be a size")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status", "says"),
    [
        ("replay --steps s.scn >/dev/full", 2, "mpool replay: No space left on device\n"),
        ("--version >/dev/full", 2, "mpool: No space left on device\n"),
        ("replay s.scn >&-", 0, ""),
        ("replay s.scn 2>&-", 0, ""),
        ("replay missing.scn 2>/dev/full", 2, ""),
        ("info nonsense 2>/dev/full", 2, ""),
    ],
)
def test_a_closed_or_full_stream_gives_no_traceback(mpool, line, status, says):
    result = shell(mpool, line)
    assert (result.returncode, result.stderr) == (status, says)


def test_options_may_stand_between_files_and_an_outputs_folder_is_made(mpool):
    mpool.write("-odd.scn", "init")
    assert shell(mpool, "replay s.scn --junit out/results.xml s.scn").stdout.endswith("\n2 passed\n")
    assert (mpool.folder / "out/results.xml").read_text().count("<testcase") == 2
    assert shell(mpool, "replay --list -- -odd.scn").stdout.startswith("-odd.scn")
