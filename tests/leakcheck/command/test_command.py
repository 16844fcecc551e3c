"""The command around one program: what passes through, and what fails the gate."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from sources import program

LEAKY = """
    import leakcheck
    def prepare():
        leakcheck.track(4096, 1500, "staging")
    prepare()
"""
CLEAN = """
    import leakcheck
    leakcheck.track(4096, 1 << 20, "staging")
    leakcheck.untrack(4096)
"""
WAITS = """
    import leakcheck, os, sys
    leakcheck.track(4096, 1500, "staging")
    print(os.getpid(), flush=True)
    sys.stdin.readline()
    leakcheck.untrack(4096)
"""


@contextlib.contextmanager
def running(project, source):
    project.write("program.py", source)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-m", "leakcheck", "program.py"]
    environment = {**os.environ, **project.env, "TMPDIR": str(project.path)}
    with subprocess.Popen(command, cwd=project.path, env=environment, text=True, **pipes) as process:
        try:
            yield process, int(process.stdout.readline())
        finally:
            process.kill()


def test_slurms_recipe_works_as_typed(project):
    project.write("program.py", LEAKY)
    recipe = "leakcheck --tool=memcheck --leak-check=yes --num-callers=8 --leak-resolution=med"
    result = project.run(*recipe.split(), sys.executable, "program.py")
    assert result.returncode == 23
    assert re.search(
        r"^==(\d+)== 1,500 bytes in 1 blocks are possibly lost in loss record 1 of 1\n"
        r"==\1==    at 0x0: prepare \(program.py:3\)\n"
        r"==\1==    by 0x0: <module> \(program.py:4\)\n",
        result.stderr,
        re.M,
    )
    assert result.stderr.count("LEAK SUMMARY") == 1


def test_a_clean_run_passes_and_is_silent_when_quiet(project):
    result = project.gate(CLEAN, "-q", "--require-activity=yes", env={"TMPDIR": str(project.path)})
    assert (result.returncode, result.stderr) == (0, "")
    assert os.listdir(project.path) == ["program.py"]


def test_streams_descriptors_arguments_and_status_pass_through(project):
    project.write(
        "program.py",
        LEAKY
        + """
    import os, sys
    print(sys.argv[2:], input())
    print("mine", file=sys.stderr)
    os.write(int(sys.argv[1]), b"extra")
    sys.exit(7)
    """,
    )
    ours, theirs = os.pipe()
    result = project.leakcheck(
        "--log-file=log", "program.py", theirs, "-q", "a b", input="in\n", pass_fds=[theirs]
    )
    os.close(theirs)
    with open(ours, "rb") as pipe:
        assert pipe.read() == b"extra"
    assert (result.returncode, result.stdout, result.stderr) == (7, "['-q', 'a b'] in\n", "mine\n")
    assert "1,500 bytes in 1 blocks" in project.read("log")


def test_the_program_starts_with_the_signal_state_it_would_have_had(project):
    command = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert project.leakcheck(*command).stdout == project.run(*command).stdout != ""


@pytest.mark.parametrize(("program", "status"), [("./absent", 127), ("./data.txt", 126)])
def test_a_program_that_cannot_start_has_a_shells_status(project, program, status):
    project.write("data.txt", "text")
    result = project.leakcheck(program)
    assert (result.returncode, result.stderr.startswith(f"leakcheck: {program}: ")) == (status, True)


def test_a_signal_reaches_the_program_and_we_die_as_it_did(project):
    with running(project, WAITS) as (process, _):
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
        report = process.stderr.read()
    assert "1,500 bytes in 1 blocks are possibly lost" in report
    assert "signal 15 (SIGTERM)" in report


# The command is stopped until the program has taken the terminal's signal, or the kernel would merge the two.
IN_OUR_GROUP = "os.kill(os.getppid(), signal.SIGSTOP)"


@pytest.mark.parametrize("preparation", [IN_OUR_GROUP, "os.setpgid(0, 0)"])
def test_ctrl_c_at_a_terminal_arrives_once(project, preparation):
    project.write(
        "program.py",
        f"""
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        {preparation}
        print("ready", flush=True)
        first = signal.sigtimedwait([signal.SIGINT], 30)
        os.kill(os.getppid(), signal.SIGCONT)
        raise SystemExit(5 if first and not signal.sigtimedwait([signal.SIGINT], 0.3) else 9)
        """,
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "leakcheck", "-q", "program.py"]
    surroundings = {"cwd": project.path, "env": {**os.environ, **project.env}}
    with subprocess.Popen(command, preexec_fn=lambda: os.login_tty(theirs), **surroundings) as process:
        assert b"ready" in os.read(ours, 100)
        os.write(ours, b"\x03")
        assert process.wait(60) == 5
    os.close(ours)
    os.close(theirs)


def test_killing_the_command_kills_the_program(project):
    def is_alive(pid):
        with contextlib.suppress(OSError):
            return ") Z" not in Path(f"/proc/{pid}/stat").read_text()

    with running(project, WAITS) as (process, pid):
        process.kill()
        deadline = time.monotonic() + 30
        while is_alive(pid):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_snapshot_shows_what_a_running_program_holds_and_disturbs_nothing(project):
    with running(project, WAITS) as (process, pid):
        for target in (process.pid, pid):
            result = project.leakcheck(f"--snapshot={target}")
            assert result.returncode == 0
            assert "1,500 bytes in 1 blocks" in result.stderr
            assert "program.py:2" in result.stderr
            assert "1,500 bytes pinned by the ledger's count, and 0 by the kernel's" in result.stderr
        process.communicate("\n", timeout=60)
        assert process.returncode == 0


def test_what_fails_the_gate_is_printed_whatever_was_asked(project):
    result = project.gate(LEAKY, "-q", "--show-leak-kinds=none", "--xml=yes", "--xml-file=a.xml")
    assert result.returncode == 23
    assert "program.py:3" in result.stderr


def test_a_run_that_tracked_nothing_says_so_and_can_fail(project):
    result = project.leakcheck("--track-origins=yes", "--vgdb=no", "true")
    assert result.returncode == 0
    assert "ignoring --track-origins, --vgdb" in result.stderr
    assert "Nothing was tracked" in result.stderr
    assert "No leak of registered memory" not in result.stderr
    assert "definitely lost: 0 bytes in 0 blocks" in result.stderr
    assert project.leakcheck("--require-activity=yes", "true").returncode == 23


def test_the_budget_is_for_the_peak_however_brief(project):
    assert project.gate(CLEAN, "--max-pinned-bytes=1MiB").returncode == 0
    result = project.gate(CLEAN, "--max-pinned-bytes=1023KiB", "--json-file=a.json")
    assert result.returncode == 23
    assert "peaked at 1,048,576 bytes, over the budget of 1,047,552" in result.stderr
    (process,) = json.loads(project.read("a.json"))["processes"]
    assert [nbytes for _, nbytes in process["pinned_over_time"]][-2:] == [1 << 20, 0]


def test_the_kernel_is_asked_about_memory_that_the_ledger_missed(project):
    source = program("untracks_locked_memory.py")
    warned, failed = (project.gate(source, "--native=no", option) for option in ("-q", "--kernel-check=fail"))
    assert (warned.returncode, failed.returncode) == (0, 23)
    assert "The kernel counts 65,536 bytes" in warned.stderr
    assert "The kernel counts 65,536 bytes" in failed.stderr


def test_a_report_that_cannot_be_written_is_printed_and_the_rest_are_written(project):
    result = project.gate(LEAKY, "--log-file=/dev/full", "--json-file=new/a.json")
    assert result.returncode == 2
    assert "cannot write a report to /dev/full: No space left on device" in result.stderr
    assert "program.py:3" in result.stderr
    assert json.loads(project.read("new/a.json"))["ok"] is False


@pytest.mark.parametrize(
    ("line", "status"),
    [("--track-origins=yes program.py 2>/dev/full", 23), ("--nonsense 2>/dev/full", 2), ("--help >&0", 141)],
)
def test_a_stream_that_cannot_be_written_leaves_the_status_meaningful(project, line, status):
    project.write("program.py", LEAKY)
    reader, broken_pipe = os.pipe()
    os.close(reader)
    command = ["sh", "-c", f'"$0" -m leakcheck {line}', sys.executable]
    result = project.run(*command, stdin=broken_pipe)
    os.close(broken_pipe)
    assert (result.returncode, result.stderr) == (status, "")
