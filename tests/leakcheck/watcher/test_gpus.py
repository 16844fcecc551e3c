"""CUDA's and HIP's host memory. There is no GPU, so the libraries are stand-ins built against the real headers."""

import os
import sys

import pytest
from sources import PROGRAMS
from watched import SHARED, SIZE, SOURCES, Watched, built, line, place

from leakcheck._watcher.libraries import is_a_librarys_own
from support import compile_c, cuda_headers

pytestmark = pytest.mark.extended

RUNTIME_CALLS = {
    "cudaMallocHost": "cuMemHostAlloc",
    "cudaHostAlloc": "cuMemHostAlloc",
    "cudaHostRegister": "cuMemHostRegister_v2",
}
DRIVER_CALLS = ["cuMemAllocHost_v2", "cuMemHostAlloc", "cuMemHostRegister_v2"]


def driver():
    return built("cuda_driver.c", cuda_headers(), *SHARED, name="libcuda.so.1")


def runtime():
    return built("cuda_runtime.c", cuda_headers(), *SHARED, name="libcudart.so.13")


def run_with_driver(*command):
    return Watched(*command, env={"LD_LIBRARY_PATH": str(driver().parent)})


def cuda(*arguments, static=False):
    linked = SOURCES / "cuda_runtime.c" if static else runtime()
    return run_with_driver(built("cuda.c", cuda_headers(), str(linked), str(driver())), *arguments)


@pytest.mark.parametrize("call", [*RUNTIME_CALLS, *DRIVER_CALLS])
def test_a_leak_counts_once_at_its_line_and_its_twin_passes(call):
    cuda(call, "leak").assert_leak("cuda.c", call, mark=call)
    cuda(call, "correct").assert_clean(made=1)


@pytest.mark.parametrize("call", ["cudaMallocHost", "cudaHostRegister"])
def test_a_static_runtime_is_seen_by_the_pointers_that_it_asks_for(call):
    leaking = cuda(call, "leak", static=True)
    (leak,) = leaking.leaks
    assert [frame["function"] for frame in leak["stack"]] == [RUNTIME_CALLS[call], call, "main"]
    assert (leak["nbytes"], place(leak["stack"][2:])) == (SIZE, line("cuda.c", call))
    cuda(call, "correct", static=True).assert_clean(made=1)


@pytest.mark.parametrize(
    ("call", "case", "kind"),
    [("cudaHostRegister", "freed", "unmapped-while-held"), ("cudaHostAlloc", "twice", "invalid-free")],
)
def test_a_misuse_is_one_error_at_its_line(call, case, kind):
    cuda(call, case).assert_misuse("cuda.c", case, kind)


@pytest.mark.parametrize(
    ("call", "case"), [("cudaHostAlloc", "reset"), ("cuMemHostRegister_v2", "destroyed")]
)
def test_what_ends_with_its_context_is_a_warning(call, case):
    cuda(call, case).assert_warning("cuda.c", case, "closed-while-held")


def test_another_contexts_end_excuses_no_leak():
    cuda("cuMemHostAlloc", "other-context").assert_leak("cuda.c", "cuMemHostAlloc", mark="cuMemHostAlloc")


def test_freeing_after_cuda_has_shut_down_is_a_warning_that_names_both_calls():
    watched = cuda("cudaHostAlloc", "late")
    watched.assert_warning("cuda.c", "late", "released-after-shutdown")
    assert place(watched.warnings[0]["related"][0]["stack"]) == line("cuda.c", "cudaHostAlloc")


@pytest.mark.parametrize(
    ("path", "is_cache"),
    [
        ("torch/lib/libtorch_cuda.so", True),
        ("torch/lib/libtorch_python.so", False),
        ("cupy/cuda/pinned_memory.cpython-311-x86_64-linux-gnu.so", True),
        ("cupy_backends/cuda/api/runtime.cpython-311-x86_64-linux-gnu.so", False),
    ],
)
def test_a_frameworks_pinned_cache_is_its_own_but_its_bindings_are_not(project, path, is_cache):
    library, flags = project.path / path, (cuda_headers(), *SHARED)
    library.parent.mkdir(parents=True)
    module = built("pinned_cache.c", *flags, str(runtime()), name="runtime.so")
    linked = ("-DTHROUGH_MODULE", module) if "pinned_memory" in path else (runtime(),)
    compile_c(SOURCES / "pinned_cache.c", library, *flags, *linked)
    watched = run_with_driver(sys.executable, "-c", f"import ctypes; ctypes.CDLL({str(library)!r}).pin()")
    assert (watched.status, watched.made) == (0 if is_cache else 23, 1), watched.text
    assert (f"kept {SIZE:,} bytes in 1 registrations of their own" in watched.text) == is_cache


def hip_library():
    if not os.path.exists("/usr/include/hip/hip_runtime_api.h"):
        pytest.skip("HIP's headers are not installed")
    return built("hip.c", "-DLIBRARY", *SHARED, name="libamdhip64.so.5")


@pytest.mark.parametrize("call", ["hipHostMalloc", "hipHostAlloc", "hipHostRegister"])
def test_a_hip_leak_counts_once_at_its_line_and_its_twin_passes(call):
    program = built("hip.c", str(hip_library()))
    Watched(program, call, "leak").assert_leak("hip.c", call, mark=call)
    Watched(program, call, "correct").assert_clean(made=1)


@pytest.mark.parametrize(
    ("library", "allocate", "free"),
    [
        (runtime, "cudaHostAlloc", "cudaFreeHost"),
        (driver, "cuMemHostAlloc", "cuMemFreeHost"),
        (hip_library, "hipHostMalloc", "hipHostFree"),
    ],
)
def test_a_leak_from_python_is_caught_at_its_line(library, allocate, free):
    script = PROGRAMS / "pins_with_ctypes.py"
    command = sys.executable, script, library(), allocate
    run_with_driver(*command).assert_leak(script, allocate)
    run_with_driver(*command, free).assert_clean(made=1)


def test_a_free_after_hip_has_shut_down_is_a_warning():
    program = built("hip.c", str(hip_library()))
    Watched(program, "hipHostMalloc", "late").assert_warning("hip.c", "released", "released-after-shutdown")


def nccl(*arguments):
    plug_in = built("middleware.c", *SHARED, name="libany-name.so")
    library = built("nccl.c", "-DLIBRARY", *SHARED, str(plug_in), name="libnccl.so.2")
    return Watched(built("nccl.c", str(library)), *arguments)


@pytest.mark.parametrize(
    "arguments",
    ["ncclMemAlloc", "ncclCommRegister", "ncclCommWindowRegister", "ncclCommWindowRegister grouped"],
)
def test_what_the_program_asks_of_nccl_is_its_own_and_what_a_plug_in_pins_is_not(arguments):
    call, *grouped = arguments.split()
    nccl(call, "leak", *grouped).assert_leak("nccl.c", call, mark=call)
    correct = nccl(call, "correct", *grouped)
    correct.assert_clean(made=2)
    assert f"kept {SIZE:,} bytes in 1 registrations of their own" in correct.text


def test_a_communicator_releases_what_is_left_in_it():
    nccl("ncclCommWindowRegister", "destroyed").assert_warning("nccl.c", "destroyed", "closed-while-held")


@pytest.mark.parametrize(
    ("path", "is_own"),
    [
        *(
            (f"/opt/lib/{name}", True)
            for name in ("nvshmem_transport_ibrc.so.3", "libnccl-net-ofi.so", "librccl-net.so")
        ),
        *(
            (f"/opt/lib/{name}", True)
            for name in ("libcufile_rdma.so.1", "libsharp_coll.so.5", "libtorch_cuda_linalg.so")
        ),
        ("/env/site-packages/torch/lib/libtorch_nvshmem.so", True),
        ("/env/site-packages/nvidia/cusparselt/lib/libcusparseLt.so.0", True),
        ("/env/site-packages/nvidia/cuda_runtime/lib/libcudart.so.12", False),
        *(
            (f"/work/{name}", False)
            for name in ("libnccl_helpers.so", "libtorch_ours.so", "libsharpen.so", "app")
        ),
    ],
)
def test_whose_a_call_is(path, is_own):
    assert is_a_librarys_own([path, "/work/app"]) == is_own
