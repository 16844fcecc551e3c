"""The cuda transport, and buffer ids for device memory. The programs are in cases.py."""

import ctypes.util
import sys

import pytest

import btl
from support import ROOT, TESTS, need_program, run

pytestmark = pytest.mark.extended

CASES = TESTS / "gpu/cases.py"
STAND_IN_ONLY = [
    "out_of_memory_evicts",
    "the_driver_shuts_down_first",
    "it_uses_the_threads_own_gpu",
    "a_hit_is_one_driver_call",
]


@pytest.mark.parametrize(
    "case",
    [
        "pins_and_leaves_the_context_alone",
        "an_interrupted_release_unpins",
        "leaves_what_others_pinned",
        "read_only_memory",
        "a_new_allocation_gets_a_new_key overlap",
        "a_new_allocation_gets_a_new_key no-overlap",
        "even_while_the_old_one_is_held",
        "a_range_over_several_mappings",
        "a_leak_is_reported",
        "a_forked_child_calls_nothing",
        *(pytest.param(case, marks=pytest.mark.stand_in_only) for case in STAND_IN_ONLY),
    ],
)
def test_case(with_driver, case):
    with_driver(sys.executable, CASES, *case.split())


@pytest.mark.parametrize("settings", ["auto auto", "auto off", "owner off"])
def test_every_live_object_can_be_copied_whole_after_every_step(with_driver, settings):
    pytest.importorskip("torch")
    with_driver(sys.executable, CASES, "every_live_object_can_be_copied_whole", *settings.split())


def test_it_conforms(with_driver):
    assert "FAIL" not in with_driver("mpool", "conform", "cuda").stdout


def test_under_leakcheck_a_leak_counts_once(with_driver):
    report = with_driver("leakcheck", "-q", sys.executable, CASES, "a_leak_is_reported", status=23).stderr
    assert report.count("in loss record") == 1 and "1,000 bytes in 1 blocks are definitely lost" in report


def test_importing_and_probing_load_no_driver(with_driver):
    program = (
        "import btl, mpool; btl.find('cuda').probe(); print('libcuda' in open('/proc/self/maps').read())"
    )
    assert with_driver(sys.executable, "-c", program).stdout == "False\n"


def test_the_example_moves_its_pages(with_driver):
    assert "every byte came back" in with_driver(sys.executable, ROOT / "examples/kv_offload.py").stdout


@pytest.mark.stand_in_only
def test_with_no_driver_info_and_the_example_say_so():
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    assert "  cuda: unavailable: there is no NVIDIA driver" in run(["mpool", "info", "cuda"]).stdout
    result = run([sys.executable, ROOT / "examples/kv_offload.py"])
    assert (result.returncode, "no NVIDIA driver" in result.stdout, result.stderr) == (0, True, "")


@pytest.mark.parametrize("device", [-1, True, "0", 1 << 40])
def test_a_bad_device_is_refused(device):
    with pytest.raises(ValueError, match="a GPU's number"):
        btl.Cuda(device=device)


@pytest.mark.real_gpu_only
def test_torch_sees_pinned_memory_and_leakcheck_passes_it(with_driver):
    with_driver("leakcheck", "-q", sys.executable, TESTS / "gpu/with_torch.py")


@pytest.mark.real_gpu_only
@pytest.mark.parametrize(("argument", "status"), [("frees", 0), ("leaks", 23)])
def test_leakcheck_on_a_program_that_nvcc_built(with_driver, tmp_path, argument, status):
    with_driver(need_program("nvcc"), "-g", TESTS / "gpu/pins.cu", "-o", tmp_path / "pins")
    report = with_driver("leakcheck", "-q", tmp_path / "pins", argument, status=status).stderr
    assert report.count("pins.cu:7") == bool(status)
