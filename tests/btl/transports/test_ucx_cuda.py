"""UCX's own CUDA build, on a stand-in for the driver."""

import os
import random
import re
import sys
import zlib
from pathlib import Path

import pytest

from driven import Driven, Raised
from support import TESTS, KiB, compile_c, cuda_headers, need_program, run

pytestmark = pytest.mark.extended

WHEEL = Path(sys.prefix, "ucx/libucx")
CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_SUPPORTED = 1, 801
OPEN = """
context = ucx.open_context() if is_adopted else None
runtime = mpool.Runtime([btl.Ucx.adopt(context) if is_adopted else "ucx"])
pool = runtime.pool()
"""


def build_stand_in(output, prefix, *sources):
    """Adds a weak function for each one that UCX's CUDA modules import, or they would not load."""
    imports = run([need_program("nm"), "-Du", *WHEEL.glob("lib/ucx/libuc[tm]_cuda.so")]).stdout
    rest = output.with_suffix(".c")
    rest.write_text(
        "".join(
            f"__attribute__((weak)) int {name}(void) {{ return {CUDA_ERROR_NOT_SUPPORTED}; }}\n"
            for name in set(re.findall(rf"\b{prefix}[A-Z]\w+", imports))
        )
    )
    compile_c(rest, output, *sources, "-shared", "-fPIC", "-Werror", f"-Wl,-soname,{output.name}")


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    if not WHEEL.exists():
        pytest.skip("libucx-cu12 is not installed")
    folder, native = tmp_path_factory.mktemp("driver"), TESTS / "btl/native"
    build_stand_in(folder / "libcuda.so.1", "cu", native / "ucx_cuda_driver.c", cuda_headers())
    build_stand_in(folder / "libnvidia-ml.so.1", "nvml")
    with_ucx = (f"-I{WHEEL / 'include'}", f"-L{WHEEL / 'lib'}", "-lucp")
    peer = compile_c(native / "ucx_peer.c", folder / "peer.so", "-shared", "-fPIC", "-Werror", *with_ucx)
    environment = {
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, [folder, WHEEL / "lib"])),
        "PYTHONPATH": str(TESTS),
        "UCX_TLS": "tcp,self,cuda_copy",
    }
    with Driven(env=environment) as process:
        process("from ucx_beside_cuda import *; assert btl.query(transports='ucx')")
        process("ucx = load_ucx_peer(path)", path=str(peer))
        yield process


@pytest.fixture(params=[False, True], ids=["own", "adopted"])
def opened(process, request):
    process(OPEN, is_adopted=request.param)
    yield process
    assert process("runtime.finalize().ok")
    process("is_adopted and ucx.ucp_cleanup(c_void_p(context)); pass")


def test_a_region_is_not_pinned_for_cuda(opened):
    assert opened("copy_beside_a_region(pool)") == (0, 0)
    assert opened("contexts() == STACK")


def test_it_would_be_if_ucx_saw_the_threads_context(opened):
    assert opened("pool.device._cuda = None; copy_beside_a_region(pool)") == (1, CUDA_ERROR_INVALID_VALUE)


def test_the_program_still_puts_from_gpu_memory_into_a_region(opened):
    data = random.Random(1).randbytes(64 * KiB)
    outcome = opened("""
        ctypes.memmove(GPU, data, len(data))
        worker, address = ucx.open_worker(pool.device.context), ctypes.create_string_buffer(4096)
        ucx.worker_address(worker, address, 4096)
        copies = count("gpu_copies")
        with pool.register(memory := fresh(len(data))) as held:
            status = ucx.put(worker, address, pool.device.pack(held.key), held.address, GPU, len(data))
        ucx.ucp_worker_destroy(worker)
        status, zlib.crc32(memory), count("gpu_copies") > copies
    """, data=data)  # fmt: skip
    assert outcome == (0, zlib.crc32(data), True)


def test_ctrl_c_never_costs_the_thread_its_contexts(process):
    stacks = process("stacks_after_each_interrupt()")
    assert len(stacks) > 10 and stacks == [process("STACK")] * len(stacks)


def test_a_ucx_that_always_pins_is_refused(process):
    with pytest.raises(Raised, match=r"pins each region for CUDA too.*UCX_TLS=\^cuda") as raised:
        process("""
            from unittest import mock
            with mock.patch("btl._transports.ucx._OLDEST_WITH_CUDA", (99, 0)):
                mpool.Runtime("ucx")
        """)
    assert raised.value.kind == "UnavailableError"
