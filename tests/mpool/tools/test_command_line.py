"""What every `mpool` subcommand does about its arguments, its environment and its streams."""

import importlib.metadata
import sys

import pytest

from support import TESTS, compile_c, run

COMMANDS = ["replay s.scn", "explore s.scn", "conform mlock", "info mlock"]


def shell(mpool, line, **env):
    """With Python's usual buffering, under which a failed write shows only at exit."""
    mpool.write("s.scn", "init")
    command = ["sh", "-c", f'"$0" -m mpool {line}', sys.executable]
    return run(command, cwd=mpool.folder, env=env)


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


def test_info_says_which_monitors_there_are_and_which_devices_go_by_address(mpool, tmp_path):
    macros = {
        "DEVICE_SIZE": "sizeof(btl_device)",
        "DEVICE_NAME": '"d"',
        "FLAGS": "BTL_BY_ADDRESS",
        "LIST": "list",
        "SYMBOL": "btl_component_v1",
        "SIZE": "sizeof(btl_component)",
        "DEREG": "dereg",
    }
    flags = [f"-D{name}={value}" for name, value in macros.items()]
    library = compile_c(TESTS / "btl/native/tiny.c", tmp_path / "tiny.so", "-shared", "-fPIC", *flags)
    printed = mpool("info", library, env={"MPOOL_MONITOR": "off"}).stdout
    assert "(by_address)" in printed and "  hooks: unavailable: monitor='off' patches nothing" in printed
    assert "  hooks: available" in mpool("info").stdout  # Trying the `ucx` transport must not hide them.


def test_options_may_stand_between_files_and_an_outputs_folder_is_made(mpool):
    mpool.write("-odd.scn", "init")
    assert shell(mpool, "replay s.scn --junit out/results.xml s.scn").stdout.endswith("\n2 passed\n")
    assert (mpool.folder / "out/results.xml").read_text().count("<testcase") == 2
    assert shell(mpool, "replay --list -- -odd.scn").stdout.startswith("-odd.scn")


def test_without_a_command_it_gives_its_version_or_lists_the_commands(mpool):
    assert mpool("--version").stdout == f"mpool {importlib.metadata.version('mpool-leakcheck')}\n"
    result = mpool()
    assert result.returncode == 2 and "name a command: " in result.stderr


@pytest.mark.parametrize("count", ["0", "-1", "many"])
def test_explore_needs_a_positive_number_of_runs(mpool, count):
    result = mpool("explore", f"--max-runs={count}", mpool.write("s.scn", "init"))
    assert result.returncode == 2 and f"'{count}' is not a positive whole number" in result.stderr
