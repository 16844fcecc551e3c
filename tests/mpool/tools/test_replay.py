"""`mpool replay`: that every check can fail, and what the command says when one does."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from support import ROOT, run

HELD = "map m 8k; register h m; "

# Steps, then the line at fault and what is said of it.
FAILING = {
    "hit": (HELD + "expect hit", 3, "it was a miss"),
    "miss": (HELD + "register g m; expect miss", 4, "it was a hit"),
    "no-error": ("alloc a 1k; free a; expect error invalid-free", 3, "the step before succeeded"),
    "other-error": ("alloc a 0; expect error limit", 2, "raised value instead"),
    "other-text": ('alloc a 0; expect error value "odd"', 2, "says something else"),
    "other-status": (
        "fail sim:0 register EIO; alloc a 1k; expect error registration status=EPERM",
        3,
        "is EIO",
    ),
    "unexpected-error": ("alloc a 1k; free a; free a; alloc b 1k", 3, "unexpected invalid-free"),
    "unexpected-error-last": ("alloc a 1k; free a; free a", 3, "unexpected invalid-free"),
    "unexpected-overrun": ("alloc a 64; write a+64 1; free a", 3, "unexpected invalid-write"),
    "unexpected-failure": ("alloc a 1k; free a; fail sim close EIO", 0, "unexpected teardown-failure"),
    "unexpected-leak": ("alloc a 1k; drop a", 1, "unexpected leak: 1,024 bytes in 1 block definitely lost"),
    "leak-of-another-kind": ("alloc a 1k; alloc b 2k; drop a; expect leak definite 1k", 2, "still reachable"),
    "leak-size": ("alloc a 1k; drop a; expect leak definite 2k", 3, "the leaks are: 1,024 bytes"),
    "leak-blocks": ("alloc a 1k; drop a; expect leak definite 1k blocks=2", 3, "in 1 block"),
    "leak-line": ("alloc a 1k; drop a; expect leak definite 1k line=2", 3, "other lines"),
    "leak-seen-only-midway": ("alloc a 1k; expect leak reachable 1k; trim", 1, "unexpected leak"),
    "tracked": ("map m 4k; track m", 2, "unexpected leak: 4,096 bytes in 1 block possibly lost"),
    "tracked-is-not-clean": ("map m 4k; track m; finalize; expect clean", 4, "there are leaks"),
    "tracked-in-a-child": ("map m 4k; fork; track m; end", 3, "in the forked child: unexpected leak"),
    "clean": ("alloc a 1k; expect clean", 2, "there are leaks"),
    "clean-of-errors": ("alloc a 64; write a+64 1; free a; expect clean", 4, "Invalid write"),
    "report": ('expect report "lost"', 1, "does not say so"),
    "pool": ("expect pool sim:0 orphaned", 1, "sim:0 is owned"),
    "pool-absent": ("expect pool sim:0 absent", 1, "sim:0 is owned"),
    "no-match": ("hints regions=1 capabilities=rma; init", 2, "supported none; requested rma"),
    "stat": (HELD + "expect stat misses > 1", 3, "misses is 1"),
    "calls": (HELD + "expect calls none", 3, "the calls were: register:m"),
    "calls-raised": ("set max_bytes 0; alloc a 1k; expect calls register", 3, "none, and then limit: "),
    "calls-subject": ("map other 4k; init; " + HELD + "expect calls register:other", 5, "were: register:m"),
    "live": (HELD + "expect live sim 0", 3, "sim has 1 region"),
    "loaded": ("init; expect unloaded sim", 2, "sim is loaded"),
    "segments": (HELD + "expect segments h 2", 3, "h has 1 segment"),
    "data": ("map m 4k; write m+7 1 byte=5; expect data m 4k 0", 3, "byte 7 of m is 0x05"),
    "unmapped": ("map m 4k; unmap m; write m", 3, "not mapped"),
    "apart": (HELD + "expect apart m m", 3, "they overlap"),
    "signals": ("signal s; expect signals s 2", 2, "1 time"),
    "warning": ('expect warning "port"', 1, "none"),
    "threads": ("expect threads 5", 1, "0 other threads"),
    "in-a-thread": ("thread; alloc a 0; end; wait never", 2, "unexpected value"),
    "in-a-child": ("fork; init; alloc a 1k; end", 3, "in the forked child: unexpected leak"),
    "in-a-callback": ("on-close sim; expect unloaded sim; end; finalize", 2, "sim is loaded"),
    "call-never-came": ("during sim:0 register; signal s; end", 1, "never came"),
    "loop-error-not-named": ("repeat 2 until=limit; alloc a 0; end", 2, "unexpected value"),
}
MALFORMED = {
    "statistic": ("expect stat hit 1", 1, "Did you mean 'hits'?"),
    "range": ("map m 4k; register h m+4000 100", 2, "outside m, which has 4,096"),
    "far-overrun": ("alloc a 64; write a+1MiB 1", 2, "outside a"),
    "part-of-a-page": ("map m 8k; unmap m+100 4k", 2, "whole pages"),
    "freed-heap": ("map m 4k kind=heap; unmap m; write m", 3, "went back to malloc"),
    "dropped": (HELD + "drop h; release h", 4, "h was dropped"),
    "backend": ("transport t backend=urng; alloc x 4096; free x", 1, "unknown backend 'urng'"),
    "library-without-a-suffix": ("transport t backend=./missing", 1, "missing"),
    "library": ("transport t backend=./missing.so", 1, "cannot use"),
    "module": ("transport t backend=missing:transport", 1, "No module named 'missing'"),
    "python-file": ("transport t backend=./mine.py", 1, "write module:object"),
}
PASSING = {
    "nothing-but-a-transport": "transport openib devices=hca0:2,hca1:0",
    "real-transport": "transport mlock; alloc a 4k; expect pool mlock:0 owned; free a",
    "unknown-on-purpose": "unload x; expect calls none; expect error unknown-name; tolerate; close-module y",
    "names-that-exist": "close-module sim:0:1; expect signals s 0; signal s; wait s",
    "statistic-as-typed": "expect stat Registered-Bytes 0",
    "free-by-address": "alloc a 1k; drop a; free a; expect clean",
    "free-at-offset-zero": "alloc a 1k; free a+0; free a; expect error invalid-free; expect clean",
    "larger-remap": "map m 4k; remap m 1MiB; write m; register h m; expect stat registered_bytes 1MiB; release h",
    "checking-by-default": "alloc a 1k; free a; expect stat quarantined_bytes > 0",
    "pool-on-any-step": "map m 4k pool=sim:0; unmap m pool=sim:0; expect clean pool=sim:0",
    "tracked-at-exit": "map m 4k; track m; exit; expect leak possible 4k line=2",
    "tracked-by-a-parent": "map m 4k; track m; fork; untrack m; end; untrack m; expect clean",
    "checking-off": "set checking off; alloc a 1k; free a; expect stat quarantined_bytes 0",
    "large-alignment": "transport t devices=0:1 alignment=2MiB; map m 4k; register h m; send h; release h",
}


@pytest.fixture(scope="module")
def cases(shared_mpool):
    for name, steps in (FAILING | MALFORMED | PASSING).items():
        shared_mpool.write(f"{name}.scn", (steps if name in PASSING else steps[0]).replace("; ", "\n"))
    return {name.removeprefix("./"): case for name, case in shared_mpool.replay(".").items()}


@pytest.mark.parametrize("name", FAILING | MALFORMED)
def test_what_is_wrong_is_reported_against_its_line(cases, name):
    _, line, says = (FAILING | MALFORMED)[name]
    assert cases[name].verdict == ("failure" if name in FAILING else "error")
    assert cases[name].text.startswith(f"./{name}.scn:{line}: " if line else f"./{name}.scn: ")
    assert says in cases[name].text


@pytest.mark.parametrize("name", PASSING)
def test_what_is_right_passes(cases, name):
    assert cases[name].verdict == "passed", cases[name].text


def test_a_report_names_the_line_and_the_variable(cases):
    assert "alloc (clean.scn:1)" in cases["clean"].report
    assert "Held by: a\n" in cases["clean"].report


def test_exit_statuses(mpool):
    mpool.write("good.scn", "init")
    mpool.write("bad.scn", "alloc a 1k")
    mpool.write("typo.scn", "init\naloc a 1k")
    assert mpool("replay", "good.scn").returncode == 0
    assert mpool("replay", "bad.scn", "good.scn").returncode == 1
    result = mpool("replay", "typo.scn", "missing.scn", "bad.scn", "good.scn")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (2, "1 passed, 1 failed, 2 malformed")
    assert "typo.scn:2: unknown step 'aloc'. Did you mean 'alloc'?" in result.stderr
    assert "missing.scn: cannot be read: No such file" in result.stderr


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["--backend=urng", "s.scn"], "Did you mean 'uring'?"),
        (["--set=max_byte=1", "s.scn"], "Did you mean 'max_bytes'?"),
        (["--junit=s.scn"], "would overwrite a scenario"),
        (["empty"], "no .scn file"),
    ],
)
@pytest.mark.slow
def test_a_bad_command_line_is_refused(mpool, words, says):
    mpool.write("s.scn", "init")
    (mpool.folder / "empty").mkdir()
    result = mpool("replay", *words)
    assert (result.returncode, says in result.stderr) == (2, True)
    assert (mpool.folder / "s.scn").read_text() == "init"


def test_a_crash_or_hang_in_a_native_transport_is_reported_against_its_step(mpool, faulty_library):
    steps = "map m 4k\nregister h m cache=off\nrelease h\ntrim"
    for fault in ("crashes-in-deregister", "hangs-in-register", "sound"):
        mpool.write(f"{fault}.scn", f"transport nic backend={faulty_library} options={fault}\n{steps}")
    cases = mpool.replay("crashes-in-deregister.scn", "hangs-in-register.scn", "sound.scn", "--timeout=1.5")
    assert cases["crashes-in-deregister"].text.endswith(":4: release h: this step crashed with SIGSEGV")
    assert cases["hangs-in-register"].text.endswith(":3: register h m cache=off: this step hung for 1.5 s")
    assert cases["sound"].verdict == "passed"


@pytest.mark.slow
def test_the_view_of_steps_shows_calls_and_pool_states(mpool):
    shown = mpool("replay", "--steps", ROOT / "scenarios/teardown/last-module-closed.scn").stdout
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert lines[lines.index("5 close-module openib:hca0:2") + 1] == "openib:hca0: orphaned, 0 regions, 0 B"
    after_unload = lines[lines.index("11 unload openib") + 1 :]
    assert after_unload[0] == "-> openib:hca0 deregister 256 KiB"
    assert after_unload[4] == "openib:hca0: detached, 0 regions, 0 B"


def test_text_from_a_file_stays_text(mpool):
    name = mpool.write("<b>[red]\x1b[2J.scn", 'expect report "]]><x/>\x1b[31m"')
    result = mpool("replay", name)
    assert "\x1b" not in result.stdout + result.stderr
    (case,) = mpool.replay(name).values()
    assert "]]><x/>\\x1b[31m" in case.text


@pytest.mark.slow
def test_long_work_shows_a_progress_bar_on_a_terminal_only(mpool):
    mpool.write("[long].scn", "repeat 9\nsleep 0.1s\nend")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "mpool", "replay", "[long].scn"]
    environment = {**os.environ, "TERM": "xterm"}
    result = subprocess.run(
        command, cwd=mpool.folder, stdout=subprocess.PIPE, stderr=theirs, env=environment, timeout=60
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        shown = terminal.read(1 << 16)
    assert b"[long].scn" in shown
    assert b"/10" in shown
    assert result.stdout == b"PASS  [long].scn\n1 passed\n"


@pytest.mark.slow
def test_ctrl_c_ends_the_runner_and_its_child(mpool):
    command = [sys.executable, "-m", "mpool", "replay", "--steps", mpool.write("s.scn", "init\nhang")]
    with subprocess.Popen(
        command, cwd=mpool.folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as runner:
        assert b"init" in runner.stdout.readline()
        runner.send_signal(signal.SIGINT)
        # The pipes end only when the child has gone too.
        assert (runner.communicate(timeout=30)[1], runner.returncode) == (b"", 130)


def test_pytest_collects_scenarios_only_when_asked(mpool):
    mpool.write("good.scn", "alloc a 1k\nfree a")
    mpool.write("bad.scn", "alloc a 1k")
    mpool.write("skipped.scn", "require idle-regions")
    mpool.write(
        "test_cost.py", "import sys\ndef test_it(): assert 'mpool._tools.scenario' not in sys.modules"
    )
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:hypothesispytest"]
    assert "1 passed" in run(pytest_command, cwd=mpool.folder).stdout
    asked = run(
        [*pytest_command, "--mpool-scenarios", "--mpool-backend=mlock", "-k", "scn"], cwd=mpool.folder
    ).stdout
    assert "1 failed, 1 passed, 1 skipped" in asked
    assert "bad.scn:1: alloc a 1k: unexpected leak" in asked
    assert "mlock keeps none" in asked
