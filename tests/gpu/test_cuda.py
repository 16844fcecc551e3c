"""The cuda transport, and buffer ids for device memory. The programs are in cases.py and in_flight.py."""

import ctypes.util
import sys

import pytest

import btl
from support import ROOT, TESTS, need_program, run

pytestmark = pytest.mark.extended

CASES, IN_FLIGHT = TESTS / "gpu/cases.py", TESTS / "gpu/in_flight.py"
STAND_IN_ONLY = [
    "out_of_memory_evicts",
    "the_driver_shuts_down_first",
    "it_uses_the_threads_own_gpu",
    "a_hit_is_one_driver_call",
    "it_makes_no_context_while_one_exists",
    "it_waits_for_the_program_to_choose_a_gpu",
    "the_memlock_limit_costs_no_hits",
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
        *(f"remapped_memory_under_a_live_tensor_misses {mode}" for mode in ("auto", "owner", "held")),
        "a_pin_outlasts_the_next_mapping",
        "a_leak_is_reported",
        "a_forked_child_calls_nothing",
        *(pytest.param(case, marks=pytest.mark.stand_in_only) for case in STAND_IN_ONLY),
    ],
)
def test_case(with_driver, case):
    with_driver(sys.executable, CASES, *case.split())


def test_pin_pins_a_tensor_in_place(with_driver):
    pytest.importorskip("torch")
    with_driver(sys.executable, CASES, "pin_pins_a_tensor_in_place")


@pytest.mark.parametrize("settings", ["auto auto", "auto off", "owner off"])
def test_every_live_object_can_be_copied_whole_after_every_step(with_driver, settings):
    pytest.importorskip("torch")
    with_driver(sys.executable, CASES, "every_live_object_can_be_copied_whole", *settings.split())


@pytest.mark.parametrize("settings", ["full off", "roomy off", "full on"])
def test_every_byte_arrives_from_memory_that_was_dropped_in_flight(with_driver, settings):
    pytest.importorskip("torch")
    with_driver(sys.executable, IN_FLIGHT, "every_byte_arrives", *settings.split())


def test_closing_a_heap_or_a_runtime_waits_for_the_gpu(with_driver):
    with_driver(sys.executable, IN_FLIGHT, "closing_a_heap_or_a_runtime_waits")


@pytest.mark.parametrize("case", ["closed none", "open none", "extended other", "open unloaded"])
def test_a_heap_over_memory_that_the_program_pinned_is_fenced(with_driver, case):
    with_driver(sys.executable, IN_FLIGHT, "memory_that_cuda_reaches_is_fenced_with_any_pools", *case.split())


def test_a_chunk_is_pinned_again_only_behind_a_fence(with_driver):
    with_driver(sys.executable, IN_FLIGHT, "a_chunk_is_pinned_again_only_behind_a_fence")


def test_a_heap_over_device_memory_is_fenced(with_driver):
    with_driver(sys.executable, IN_FLIGHT, "device_memory_is_fenced")


@pytest.mark.stand_in_only
@pytest.mark.parametrize(
    "case",
    [
        "ordinary_memory_starts_nothing_and_is_not_fenced",
        "frees_are_fenced_in_batches_and_nothing_waits",
        "a_heap_stays_small_while_the_gpu_keeps_up",
        "a_wait_at_a_limit_keeps_to_its_timeout_and_can_be_interrupted",
        "a_heap_stays_small_while_the_gpu_keeps_up refused",
        "events_are_used_again",
        "an_event_outlives_the_wait_for_it",
        "blocks_that_another_thread_takes_back_are_room",
        "a_thread_that_makes_a_fence_keeps_no_other_waiting",
        "an_interrupted_free_leaves_a_fence",
        "an_interrupted_close_still_ends_the_heap",
        "a_drop_outwaits_another_thread_that_waits_for_the_gpu",
        "an_event_stands_in_for_the_fence object",
        "an_event_stands_in_for_the_fence handle",
        "an_event_says_nothing_of_a_view_that_outlives_it",
        "a_capture_is_never_spoiled blocking",
        "a_capture_is_never_spoiled torch",
        "a_capture_is_never_spoiled torch-current",
        "a_capture_is_never_spoiled blocking-beside-torch",
    ],
)
def test_in_flight(with_driver, case):
    with_driver(sys.executable, IN_FLIGHT, *case.split())


@pytest.mark.stand_in_only
@pytest.mark.parametrize(
    "case",
    [
        "every_byte_arrives full off",
        "a_heap_stays_small_while_the_gpu_keeps_up",
        "a_wait_at_a_limit_keeps_to_its_timeout_and_can_be_interrupted",
        "a_capture_is_never_spoiled blocking",
    ],
)
def test_in_flight_on_a_driver_that_cannot_record_a_whole_context(with_old_driver, case):
    if case.startswith("every"):
        pytest.importorskip("torch")
    with_old_driver(sys.executable, IN_FLIGHT, *case.split())


def test_it_conforms(with_driver):
    assert "FAIL" not in with_driver(sys.executable, "-m", "mpool", "conform", "cuda").stdout


def test_under_leakcheck_a_leak_counts_once(with_driver):
    report = with_driver(
        sys.executable, "-m", "leakcheck", "-q", sys.executable, CASES, "a_leak_is_reported", status=23
    ).stderr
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
    with_driver(sys.executable, "-m", "leakcheck", "-q", sys.executable, TESTS / "gpu/with_torch.py")


@pytest.mark.real_gpu_only
def test_torch_gets_the_bytes_of_dropped_tensors_and_keeps_its_capture(with_driver):
    with_driver(sys.executable, TESTS / "gpu/torch_in_flight.py")


@pytest.mark.real_gpu_only
@pytest.mark.parametrize(("argument", "status"), [("frees", 0), ("leaks", 23)])
def test_leakcheck_on_a_program_that_nvcc_built(with_driver, tmp_path, argument, status):
    with_driver(need_program("nvcc"), "-g", TESTS / "gpu/pins.cu", "-o", tmp_path / "pins")
    report = with_driver(
        sys.executable, "-m", "leakcheck", "-q", tmp_path / "pins", argument, status=status
    ).stderr
    assert report.count("pins.cu:7") == bool(status)
