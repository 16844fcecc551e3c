"""What no hook sees, from the kernel's own counts."""

import json
import signal
from pathlib import Path

import pytest

from leakcheck._analysis.findings import Findings, Usage
from leakcheck._command.kernel_counts import KernelCount, with_unexplained
from leakcheck._support.procfs import Process
from support import compile_c, need_program

SOURCE = Path(__file__).parents[1] / "programs" / "unseen_locks.c"
COUNTED = "The kernel counts 4,194,304 bytes"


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
    assert "no leaks are possible" not in result.stderr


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
    assert (result.returncode, result.stderr) == (0, "")
    for option in ("--trace-children=no", "--trace-children-skip=*/stat?c"):
        assert project.leakcheck("--kernel-check=fail", option, *command).returncode == 0


def test_by_default_nothing_is_traced_and_the_last_sample_is_a_note(project, dynamic):
    assert "TracerPid:\t0\n" in project.leakcheck("cat", "/proc/self/status").stdout
    result = project.leakcheck(dynamic, "wait")
    assert (result.returncode, COUNTED in result.stderr, "last sample" in result.stderr) == (0, True, True)


def test_a_sample_between_a_call_and_its_record_is_not_reported():
    process, count = Process(1), KernelCount(peak=8192, unexplained=8192)
    part = Findings(process, usage={process: Usage(peak_pinned_bytes=count.peak_beside(4096))})
    assert with_unexplained(part, count, "fail") == part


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
