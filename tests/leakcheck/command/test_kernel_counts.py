"""What no hook sees, from the kernel's own counts."""

import json
import mmap
import signal
from pathlib import Path

import pytest

from leakcheck._analysis.findings import Usage
from leakcheck._command.kernel_counts import KernelCount, KernelCounts
from leakcheck._ledger.layout import RecordTableHeader
from support import compile_c, need_program

pytestmark = pytest.mark.extended

SOURCE = Path(__file__).parents[1] / "programs" / "unseen_locks.c"
COUNTED = "The kernel counts 4,194,304 bytes"
PAGE, MIB = mmap.PAGESIZE, 1 << 20
MAP_LOCKED = 0x2000


@pytest.fixture(scope="module")
def static(tmp_path_factory):
    return compile_c(SOURCE, tmp_path_factory.mktemp("c") / "static", "-static", "-pthread")


@pytest.fixture(scope="module")
def dynamic(tmp_path_factory):
    return compile_c(SOURCE, tmp_path_factory.mktemp("c") / "dynamic", "-pthread")


@pytest.mark.parametrize("linked", ["static", "dynamic"])
@pytest.mark.parametrize("steps", ["", "signals thread-exits"])
def test_what_is_locked_at_exit_fails_however_brief_the_program(project, request, linked, steps):
    options = "--kernel-check=fail", "--max-pinned-bytes=1MiB"
    result = project.leakcheck(*options, request.getfixturevalue(linked), *steps.split())
    assert result.returncode == 23
    assert COUNTED in result.stderr
    assert "peaked at 4,194,304 bytes" in result.stderr
    assert "No leak of registered memory" not in result.stderr


@pytest.mark.parametrize("steps", ["wait unlock", "wait main-thread-ends"])
def test_unlocking_just_before_exit_is_legal_but_counts_for_the_budget(project, static, steps):
    assert project.leakcheck("--kernel-check=fail", static, *steps.split()).returncode == 0
    result = project.leakcheck("--max-pinned-bytes=4095KiB", static, *steps.split())
    assert result.returncode == 23


def test_a_child_is_counted_unless_it_is_left_out(project, static):
    command = "sh", "-c", '"$0" wait $1; true', static
    result = project.leakcheck("--kernel-check=fail", *command)
    assert (result.returncode, COUNTED in result.stderr, "Seen in: pid" in result.stderr) == (23, True, True)
    result = project.leakcheck("-q", "--kernel-check=fail", *command, "unlock")
    assert (result.returncode, COUNTED in result.stderr, result.stderr.count("Warning")) == (0, False, 1)
    assert "is statically linked" in result.stderr
    for option in ("--trace-children=no", "--trace-children-skip=*/stat?c"):
        assert project.leakcheck("--kernel-check=fail", option, *command).returncode == 0


def test_by_default_nothing_is_traced_and_the_last_sample_is_a_warning(project, static):
    assert "TracerPid:\t0\n" in project.leakcheck("cat", "/proc/self/status").stdout
    result = project.leakcheck("env", static, "wait")
    assert (result.returncode, COUNTED in result.stderr, "last sample" in result.stderr) == (0, True, True)


def test_a_child_that_shares_its_parents_memory_is_not_counted_again(project, tmp_path):
    program = compile_c(SOURCE.with_name("shared_address_space.c"), tmp_path / "program")
    result = project.leakcheck("-q", "--max-pinned-bytes=5MiB", program)
    assert (result.returncode, result.stderr) == (0, "")


def table(made=0, ended=0, each=0):
    pinned = (made - ended) * each
    return [
        RecordTableHeader(total_made=made, total_ended=ended, total_bytes=made * each, pinned_bytes=pinned)
    ]


@pytest.mark.parametrize(
    ("pinned", "before", "after", "made_bytes", "peak", "unexplained"),
    [
        pytest.param(PAGE, [], [], PAGE, PAGE, 0, id="recorded just afterwards"),
        pytest.param(2 * PAGE, [], [], PAGE, PAGE, 0, id="the same, across two pages"),
        pytest.param(3 * MIB, table(), table(), 3 * MIB, MIB, 0, id="three threads, recorded in turn"),
        pytest.param(MIB, table(1, 1, MIB), table(1, 1, MIB), MIB, MIB, 0, id="release recorded first"),
        pytest.param(99 * PAGE, table(99, 0, 8), table(99, 99, 8), 792, 792, 0, id="released between reads"),
        pytest.param(99 * PAGE, table(), table(99, 99, 8), 792, 792, 0, id="made and released between reads"),
        pytest.param(PAGE, [], [], 0, 0, PAGE, id="never recorded"),
        pytest.param(MIB, table(), table(), PAGE, PAGE, MIB, id="more than was recorded afterwards"),
        pytest.param(2 * MIB, table(1, 0, MIB), table(1, 0, MIB), MIB, MIB, MIB, id="beside a record"),
    ],
)
def test_a_sample_counts_only_if_no_race_explains_it(pinned, before, after, made_bytes, peak, unexplained):
    count = KernelCounts().update(1, pinned, before, after)
    ledger = Usage(made_bytes=made_bytes, peak_pinned_bytes=peak)
    assert count.without_races(ledger).unexplained == unexplained


def test_a_count_at_exit_is_no_race():
    count = KernelCount(peak=PAGE, unexplained=PAGE, is_final=True)
    assert count.without_races(Usage(made_bytes=MIB, peak_pinned_bytes=MIB)).unexplained == PAGE


def test_part_pages_that_are_released_during_a_sample_do_not_raise_the_peak():
    assert KernelCounts().update(1, 99 * PAGE, table(99, 0, 8), table(99, 99, 8)).peak_beside(792) == 792


def test_a_pin_that_is_recorded_after_the_last_sample_is_not_reported(project):
    """MAP_LOCKED holds open the moment in which the kernel counts a page and the ledger does not."""
    source = f"""
        import ctypes, mmap, os, time
        libc, memory = ctypes.CDLL(None), mmap.mmap(-1, {PAGE}, mmap.MAP_PRIVATE | {MAP_LOCKED})
        page = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
        time.sleep(0.5)
        assert libc.mlock(page, {PAGE}) == 0
        os._exit(0)
    """
    report = project.gate(source).stderr
    assert f"{PAGE:,} bytes in 1 blocks are possibly lost" in report
    assert "The kernel counts" not in report


def test_leak_sanitizer_still_works(project):
    program = compile_c(SOURCE, project.path / "asan", "-pthread", "-fsanitize=address")
    for command in ([program], ["env", program]):
        result = project.leakcheck("--kernel-check=fail", *command, "wait", "unlock")
        assert result.returncode == 0, result.stderr


def test_a_traced_program_stops_goes_on_and_dies_as_it_would_have(project):
    script = "(sleep 0.3; touch resumed; kill -CONT $$) & kill -STOP $$; test -e resumed && kill -TERM $$"
    assert project.leakcheck("--kernel-check=fail", "sh", "-c", script).returncode == -signal.SIGTERM


def test_the_kernels_rounding_to_pages_breaks_no_budget(project):
    source = """
        import ctypes, mmap, time
        memory = mmap.mmap(-1, 1 << 17)
        address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)) + 8)
        assert ctypes.CDLL(None).mlock(address, 65536) == 0
        time.sleep(0.3)
        ctypes.CDLL(None).munlock(address, 65536)
    """
    assert project.gate(source, "--max-pinned-bytes=65536", "--kernel-check=fail").returncode == 0


@pytest.mark.slow
def test_fios_fixed_buffers_count_and_are_no_leak(project):
    job = "--name=a --ioengine=io_uring --fixedbufs --size=4m --bs=256k --iodepth=8 --time_based --runtime=1"
    options = "--native=no", "--kernel-check=fail", "--max-pinned-bytes=1MiB", "--json-file=a.json"
    project.leakcheck(*options, need_program("fio"), *job.split())
    (error,) = json.loads(project.read("a.json"))["errors"]
    assert "peaked at 2,097,152 bytes" in error["message"]
