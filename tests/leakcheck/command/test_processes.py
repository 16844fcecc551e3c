"""The ledger under the command: crashes, children, damage and hostile surroundings."""

import json
import os
import re
import shutil
import signal
import sys

import pytest
from sources import program

from leakcheck._command import run_folder
from leakcheck._command.options import Options
from leakcheck._command.sampler import Sampler
from leakcheck._ledger.layout import RecordTableHeader
from support import need_program


def leaks(project, name="a.json"):
    return sorted((leak["kind"], leak["nbytes"]) for leak in json.loads(project.read(name))["leaks"])


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("ctypes.string_at(0)", -signal.SIGSEGV),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL),
        ("os._exit(0)", 23),
    ],
)
def test_the_report_survives_a_sudden_end(project, ending, status):
    result = project.gate(
        program("leaks_and_errors.py") + f"import ctypes, os\n{ending}",
        "--json-file=a.json",
    )
    assert result.returncode == status
    assert leaks(project) == [("definite", 7), ("possible", 3000)]
    assert "program.py:12" in result.stderr
    assert "This happened 3 times" in result.stderr
    assert "ended without its exit handlers" in result.stderr


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_children_are_judged_after_their_threads(project, method):
    result = project.gate(
        program("multiprocessing_child.py"),
        "--json-file=a.json",
        env={"START_METHOD": method},
    )
    assert (result.returncode, leaks(project)) == (23, [("definite", 10)]), result.stderr
    assert "Seen in: pid" in result.stderr


def test_a_forked_child_neither_writes_nor_answers_for_its_parents_tables(project):
    project.gate(
        program("forked_child.py"),
        "--json-file=a.json",
    )
    assert leaks(project) == [("possible", 50000), ("reachable", 1)]


FAMILY = """
    import os, subprocess, sys
    subprocess.run([sys.executable, "-c", "import leakcheck; leakcheck.track(1, 100, 'spawned')"])
    child = os.fork()
    import leakcheck
    leakcheck.track(1, 1 if child else 10, "x")
    if child:
        os.wait()
"""


def test_trace_children_no_keeps_forks_and_drops_other_programs(project):
    project.gate(FAMILY, "--trace-children=no", "--leak-resolution=high", "--json-file=a.json")
    assert leaks(project) == [("possible", 11)]


def test_percent_p_gives_each_process_a_file(project):
    project.gate(FAMILY, "--log-file=logs/%q{JOB}.%p.100%%", "--json-file=json/%p.json", env={"JOB": "unit"})
    logs = {name: project.read(f"logs/{name}") for name in os.listdir(project.path / "logs")}
    assert all(name == f"unit.{text.split('==')[1]}.100%" for name, text in logs.items())
    sizes = sorted(text.split("in use at exit: ")[1].split()[0] for text in logs.values())
    assert sizes == ["1", "10", "100"]
    assert "111 bytes in 3 blocks" in project.leakcheck("--merge", "json").stderr


def test_a_child_that_outlives_the_program_is_waited_for_briefly(project):
    result = project.gate(program("outlived_by_a_child.py"))
    assert result.returncode == 0, result.stderr


def test_another_writer_in_the_same_process_joins_its_report(project):
    """What a native watcher does: a journal and a table of its own, with nothing of ours imported."""
    result = project.gate(
        program("foreign_writer.py"),
        "--json-file=a.json",
    )
    assert "at 0xBEEF: ibv_reg_mr (in /lib/libibverbs.so)\n" in result.stderr
    assert "Made as: registration (verbs)" in result.stderr
    assert [process["made"] for process in json.loads(project.read("a.json"))["processes"]] == [2]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    from support import run_python

    folder = tmp_path_factory.mktemp("run")
    (folder / "intact").touch()
    source = """
        import os, leakcheck
        from leakcheck._api.process_ledger import current
        leakcheck.track(1, 1, "judged")
        current().process_scope.judge()
        leakcheck.track(2, 2, "judged")
        os._exit(0)
    """
    run_python(source, env={"LEAKCHECK_RUN": str(folder)})
    parts, errors = run_folder.read(folder, "warn", {})
    assert (len(parts[0].leaks), errors) == (2, [])
    return folder


def _without(word):
    return lambda data: b"".join(line for line in data.splitlines(True) if word not in line)


DAMAGE = {
    "no sentinel": ("intact", None),
    "no table": ("*.book", None),
    "no journal": ("*.journal", None),
    "empty table": ("*.book", lambda data: b""),
    "short table": ("*.book", lambda data: data[:4200]),
    "zeroed table": ("*.book", lambda data: bytes(len(data))),
    "wild count": ("*.book", lambda data: data[:64] + b"\x7f" * 8 + data[72:]),
    "lowered count": ("*.book", lambda data: data[:64] + b"\x01" + data[65:]),
    "wild records": ("*.book", lambda data: data[:4096] + b"\xff" * (len(data) - 4096)),
    "zeroed records": ("*.book", lambda data: data[:4096].ljust(len(data), b"\0")),
    "empty journal": ("*.journal", lambda data: b""),
    "short journal": ("*.journal", lambda data: data[:-3]),
    "garbage": ("*.journal", lambda data: data + b"\xff\x00\n"),
    "wrong types": ("*.journal", lambda data: data + b'["note", 3]\n'),
    "no verdicts": ("*.journal", _without(b'"leaks"')),
    "no sites": ("*.journal", _without(b'"site"')),
    "unnamed table": ("*.journal", _without(b'"book"')),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_any_damage_is_an_error(finished_run, tmp_path, damage):
    pattern, change = DAMAGE[damage]
    (path,) = shutil.copytree(finished_run, tmp_path / "run").glob(pattern)
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    assert [error.kind for error in run_folder.read(path.parent, "warn", {})[1]] == ["ledger-damaged"]


def test_a_removed_ledger_fails_the_gate(project):
    result = project.leakcheck("sh", "-c", 'rm -r "${LEAKCHECK_RUN:?}"')
    assert result.returncode == 23
    assert "is damaged" in result.stderr
    assert "No leak of registered memory" not in result.stderr


BALANCED = """
    for address in range(20000):
        leakcheck.track(address, 1, "x")
    for address in range(20000):
        leakcheck.untrack(address)
    print("finished")
"""


@pytest.mark.parametrize(
    ("surroundings", "cause"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, -1))", "File too large"),
        ("resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))", "Too many open files"),
        ("leakcheck.snapshot(); resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))", "Too many open files"),
    ],
)
def test_a_ledger_that_cannot_be_written_fails_the_gate_and_spares_the_program(project, surroundings, cause):
    result = project.gate(f"\n    import leakcheck, resource; {surroundings}{BALANCED}")
    assert (result.returncode, result.stdout) == (23, "finished\n"), result.stderr
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_a_full_temporary_folder_is_named_and_gives_no_bus_error(project):
    project.write("program.py", f"\n    import leakcheck{BALANCED}")
    (project.path / "small").mkdir()
    script = 'mount -t tmpfs -o size=256k none small && echo mounted && TMPDIR=small exec "$@"'
    command = ["sh", "-c", script, "sh", sys.executable, "-m", "leakcheck", "program.py"]
    result = project.run(need_program("unshare"), "--map-root-user", "--mount", *command)
    if "mounted" not in result.stdout:
        pytest.skip(f"cannot mount a small file system: {result.stderr}")
    assert (result.returncode, result.stdout) == (23, "mounted\nfinished\n")
    assert "small: No space left on device" in result.stderr


def test_a_long_runs_samples_are_thinned_and_keep_their_peak():
    sampler = Sampler("", Options())
    for tick in range(20_000):
        sampler._add(1, tick / 10, 10**9 if tick == 777 else tick % 50 + 1)
    assert len(sampler.series[1]) <= 1000
    assert (77.7, 10**9) in sampler.series[1]


@pytest.mark.parametrize("cut", ["line", "first line", "slot"])
def test_a_kill_in_the_middle_of_an_entry_loses_that_entry_only(finished_run, tmp_path, cut):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    (journal,), (table,) = folder.glob("*.journal"), folder.glob("*.book")
    if cut == "line":
        journal.write_bytes(journal.read_bytes() + b'["site",9,[["f"')
    elif cut == "first line":
        (folder / "1-a.journal").write_bytes(b'["process",1,')
    else:  # After many balanced calls, a new slot has been taken and is not yet filled.
        header = RecordTableHeader.from_buffer(data := bytearray(table.read_bytes()))
        header.used += 1
        header.total_made += 100
        header.total_ended += 100
        table.write_bytes(data)
    parts, errors = run_folder.read(folder, "warn", {})
    assert (len(parts[0].leaks), errors) == (2, [])


def test_a_childs_crash_is_named_with_its_leaks(project):
    project.write(
        "rank.py", "import leakcheck, os, time; leakcheck.track(1, 1, 'x'); time.sleep(0.3); os.abort()"
    )
    result = project.leakcheck("sh", "-c", f"ulimit -c 0; PMI_RANK=3 {sys.executable} rank.py; exit $?")
    # Only newer kernels say what killed another's child. On the others, the launcher's status does.
    assert re.search(r"signal 6 \(SIGABRT\)(: rank 3 |\.$)", result.stderr, re.M), result.stderr


def test_a_crash_is_named_even_if_nobody_waits_for_the_child(project):
    source = """
        import os, time, leakcheck
        if not os.fork():
            leakcheck.track(1, 1, "x")
            os.kill(os.getpid(), 9)
        time.sleep(0.5)
    """
    assert "signal 9 (SIGKILL): pid" in project.gate(source).stderr


def test_the_chart_ends_at_what_was_leaked(project):
    source = """
        import leakcheck, time
        leakcheck.track(1, 5000, "lost")
        leakcheck.track(2, 4000, "freed")
        leakcheck.untrack(2)
    """
    project.gate(source, "--json-file=a.json")
    (process,) = json.loads(project.read("a.json"))["processes"]
    assert [nbytes for _, nbytes in process["pinned_over_time"]][-2:] == [9000, 5000]


def test_ctrl_c_leaves_no_lock_held(project):
    result = project.run(sys.executable, project.write("program.py", program("interrupted_locks.py")))
    assert result.returncode == 0, result.stderr
