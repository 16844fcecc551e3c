"""MPOOL_RECORD: a recording replays to the program's own figures and leaks, and sizes its cache."""

import json
import sys

import pytest

from support import ROOT, TESTS, run, run_python

pytestmark = pytest.mark.extended

BUSY = TESTS / "mpool/tools/helpers/busy_program.py"
OWNING = TESTS / "mpool/tools/helpers/owning_program.py"
PINNING = TESTS / "mpool/tools/helpers/pinning_program.py"
SMALL = """
    import mpool, os
    runtime = mpool.Runtime("mlock")
    runtime.alloc(100).free()
"""


def record(mpool, *program):
    result = run([sys.executable, *program], cwd=mpool.folder, env={"MPOOL_RECORD": "run.scn"})
    assert result.returncode == 0, result.stderr
    return result.stdout, (mpool.folder / "run.scn").read_text()


def test_an_example_replays_to_the_same_statistics(mpool):
    printed, recording = record(mpool, ROOT / "examples/own_transport.py")
    misses, _, hits, _ = printed.split()
    assert f"expect stat hits {hits}\nexpect stat misses {misses}\n" in recording
    assert mpool.replay("run.scn")["run"][:2] == ("passed", "")


@pytest.fixture(scope="module")
def busy(shared_mpool):
    printed, recording = record(shared_mpool, BUSY, "caller")
    return *json.loads(printed), recording


def test_a_busy_program_replays_to_the_same_statistics_and_leaks(shared_mpool, busy):
    stats, leaks, recording = busy
    assert leaks == {"definite": 3000, "indirect": 3000, "possible": 500, "reachable": 65536}
    assert min(stats["hits"], stats["misses"], stats["evictions"], stats["invalidations"]) > 10
    for figure in ("hits", "misses", "evictions", "invalidations", "peak_registered_bytes"):
        assert f"expect stat {figure} {stats[figure]}\n" in recording
    for kind, nbytes in leaks.items():
        assert f"expect leak {kind} {nbytes} blocks=1\n" in recording
    assert "# busy_program.py:" in recording
    assert shared_mpool.replay("run.scn")["run"][:2] == ("passed", "")


@pytest.mark.slow
def test_with_a_helper_thread_the_figures_are_expected_within_bounds(mpool):
    printed, recording = record(mpool, BUSY, "concurrent")
    misses = json.loads(printed)[0]["misses"]
    assert f"expect stat misses <= {misses * 103 // 100}\n" in recording
    assert mpool.replay("run.scn")["run"][:2] == ("passed", "")


GROWING = """
array = numpy.zeros(40 * mmap.PAGESIZE, "uint8")
with pool.register(array[: 10 * mmap.PAGESIZE]), pool.register(array[: 15 * mmap.PAGESIZE]):
    with pool.register(array[: 25 * mmap.PAGESIZE]):  # A hit, since the region has grown ahead.
        pool.register(array).release()  # This one has no room to grow.
"""
IN_A_FILE = """
from mpool._base.libc import memory_file
with open(memory_file("data"), "w+b") as file:
    file.truncate(1 << 16)
    memory = mmap.mmap(file.fileno(), 0)
time.sleep(0.05)  # Older kernels' change times move in ticks.
for _ in range(2):
    pool.register(memory).release()
"""


@pytest.mark.parametrize("monitor", ["auto", "hooks"])
@pytest.mark.parametrize("work", [GROWING, IN_A_FILE], ids=["growing", "in a file"])
def test_a_replay_keeps_and_grows_the_regions_that_the_program_did(mpool, work, monitor):
    runtime = f"runtime = mpool.Runtime('uring', monitor={monitor!r})"
    _, recording = record(
        mpool, "-c", f"import mmap, time, numpy, mpool\n{runtime}\npool = runtime.pool(){work}"
    )
    assert "expect stat hits 1\n" in recording
    assert mpool.replay("run.scn")["run"][:2] == ("passed", "")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("device", "setting", "lines"),
    [
        ("mlock", "cache=owner", ["set cache owner", "idle-for-owners=yes", "like=buffer", "destroy o"]),
        ("by-address", "cache=auto", ["by-address=yes", "require monitor", "destroy o"]),
        ("plain", "monitor=hooks", ["set monitor hooks", "require hooks", "remap m"]),
        slow("plain", "cache=owner", ["destroy o"]),
        slow("plain", "cache=auto", ["remap m"]),
        slow("by-address", "cache=owner", ["destroy o"]),
        slow("by-address", "monitor=hooks", ["destroy o"]),
        slow("no-overlap", "cache=owner", ["destroy o"]),
        slow("no-overlap", "cache=auto", ["destroy o"]),
    ],
)
def test_a_program_with_owners_replays_to_the_same_statistics(mpool, device, setting, lines):
    printed, recording = record(mpool, OWNING, device, setting)
    stats = json.loads(printed)
    assert min(stats["hits"], stats["misses"], stats["invalidations"]) > 10
    expected = [f"expect stat {figure} {stats[figure]}\n" for figure in ("hits", "misses", "invalidations")]
    assert [line for line in [*lines, *expected, "expect leak reachable 50 "] if line not in recording] == []
    assert mpool.replay("run.scn")["run"][:2] == ("passed", "")


@pytest.mark.parametrize("device", ["plain", "by-address", slow("no-overlap"), slow("mlock")])
def test_pins_and_releases_that_wait_replay_to_the_same_statistics(mpool, device):
    printed, recording = record(mpool, PINNING, device)
    stats = json.loads(printed)
    assert min(stats["hits"], stats["misses"]) > 10
    expected = [
        f"expect stat {figure} {stats[figure]}\n" for figure in ("hits", "misses", "peak_registered_bytes")
    ]
    lines = ["\npin pinned o", "label='kv'", "\nunpin o", " after=h1_done\n", "\nsignal h1_done\n", *expected]
    assert [line for line in lines if line not in recording] == []
    assert "expect leak" not in recording and mpool.replay("run.scn")["run"][:2] == ("passed", "")


def test_other_limits_give_a_table_to_size_the_cache_by(shared_mpool, busy):
    result = shared_mpool("replay", "run.scn", "--compare", "max_regions=1,12,none")
    assert result.returncode == 0, result.stdout + result.stderr
    heading, tiny, recorded, unlimited = [line.split() for line in result.stdout.splitlines()[1:]]
    assert " ".join(heading) == "max_regions Hit rate Hits Misses Evictions Refused Peak pinned"
    assert recorded[2:6] == [f"{busy[0][name]:,}" for name in ("hits", "misses", "evictions")] + ["0"]
    assert int(tiny[2]) < int(recorded[2]) < int(unlimited[2])
    assert (int(tiny[5]) > 0, unlimited[4]) == (True, "0")


def test_no_runtime_overwrites_the_recording_of_another(mpool):
    program = f"""{SMALL}
    if not os.fork():
        mpool.Runtime("mlock").alloc(200).free()
        os._exit(0)  # As a crash would, this leaves no ending.
    os.wait()
    mpool.Runtime("mlock").alloc(300).free()
    """
    assert run_python(program, cwd=mpool.folder, env={"MPOOL_RECORD": "run.scn"}).returncode == 0
    texts = [path.read_text() for path in mpool.folder.glob("*.scn")]
    assert sorted(text.split("\nalloc b1 ")[1][:3] for text in texts) == ["100", "200", "300"]
    assert {case.verdict for case in mpool.replay(".").values()} == {"passed"}


def test_a_recording_that_cannot_start_raises_and_one_that_cannot_go_on_warns(mpool):
    result = run_python(SMALL, env={"MPOOL_RECORD": str(mpool.folder / "missing/run.scn")})
    assert "MPOOL_RECORD: cannot write" in result.stderr
    result = run_python(SMALL, env={"MPOOL_RECORD": "/dev/full"})
    assert (result.returncode, "stops here: No space left" in result.stderr) == (0, True)


@pytest.mark.slow
def test_a_million_steps_take_no_more_memory_than_a_tenth_of_them(mpool):
    def peak_kibibytes(steps):
        with open(mpool.folder / "long.scn", "w") as file:
            file.write("set quarantine_bytes 64KiB\nmap m 1MiB\n")
            for n in range(steps // 4):
                file.write(f"alloc a{n} 100\nregister h{n} m+{n % 250 * 4096} 4k\nrelease h{n}\nfree a{n}\n")
        program = """
            import resource, subprocess, sys
            subprocess.run([sys.executable, "-m", "mpool", "replay", "-q", "long.scn"], check=True)
            print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
        """
        return int(run_python(program, cwd=mpool.folder, timeout=1200).stdout)

    assert peak_kibibytes(1_000_000) < 1.1 * peak_kibibytes(100_000)


def test_heaps_arrays_and_labels_replay_to_the_same_figures_and_leaks(mpool):
    _, recording = record(mpool, TESTS / "mpool/tools/helpers/heap_program.py")
    for words in [
        "heap p1 h1 label=\"it's a 'store' # 1\"",
        " 262144 heap=p1 label='page'",
        " 524288 label='numpy'",
        "\nempty ",
        "\nclose p1\n",
        "expect leak definite 65536 blocks=1",
        "expect leak reachable 262144 blocks=1",
    ]:
        assert words in recording
    assert mpool.replay("run.scn")["run"][:2] == ("passed", "")
