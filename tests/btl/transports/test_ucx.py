import errno
import random
import zlib

import pytest

import btl
from driven import Driven, Raised
from support import TESTS, KiB, MiB, compile_c


@pytest.fixture(scope="module")
def processes(libucp, tmp_path_factory):
    output = tmp_path_factory.mktemp("ucx") / "peer.so"
    compile_c(TESTS / "btl/native/ucx_peer.c", output, "-shared", "-fPIC", "-Werror", "-lucp")
    with Driven() as target, Driven() as peer:
        for process in (target, peer):
            process(
                "assert btl.query(transports='ucx')"
            )  # So that the helper gets the library that we chose.
            process("ucx = load_ucx_peer(path)", path=str(output))
        peer("worker = ucx.open_worker(ucx.open_context())")
        yield target, peer


@pytest.mark.parametrize("is_adopted", [False, True], ids=["own", "adopted"])
def test_a_peer_puts_into_memory_that_we_registered(processes, is_adopted):
    target, peer = processes
    target("""
        context = ucx.open_context() if is_adopted else None
        runtime = mpool.Runtime([btl.Ucx.adopt(context) if is_adopted else "ucx"])
        pool = runtime.pool()
        worker, address = ucx.open_worker(pool.device.context), ctypes.create_string_buffer(4096)
        size = ucx.worker_address(worker, address, 4096)
        memory = fresh(MiB)
        """, is_adopted=is_adopted)  # fmt: skip
    assert target("pool.device.threading") == ("caller" if is_adopted else "concurrent")
    # The manual says that UCX lets a peer write through a read-only key too.
    for seed, access in ((1, None), (2, int(btl.Access.REMOTE_READ))):
        offer = target("""
            remap(memory)
            held = pool.register(memory, access=access and btl.Access(access))
            address.raw[:size], pool.device.pack(held.key), held.address
        """, access=access)  # fmt: skip
        data = random.Random(seed).randbytes(MiB)
        peer.start("ucx.put(worker, *offer, random.Random(seed).randbytes(MiB), MiB)", offer=offer, seed=seed)
        target("""
            done = threading.Event()
            def serve():
                while not done.is_set():
                    ucx.ucp_worker_progress(worker)
            (server := threading.Thread(target=serve)).start()
        """)
        assert peer.finish() == 0
        assert target("done.set(); server.join(); held.release(); zlib.crc32(memory)") == zlib.crc32(data)
    assert target("pool.stats().misses") == 2
    assert target("ucx.ucp_worker_destroy(worker); runtime.finalize().ok")
    if is_adopted:
        target("ucx.ucp_worker_destroy(ucx.open_worker(context)); ucx.ucp_cleanup(ctypes.c_void_p(context))")


def test_an_adopted_context_is_never_cleaned_up(processes):
    target, _ = processes
    assert target("count_cleanups(ucx)") == [0, 1]


def test_a_bad_setting_is_named(processes):
    with pytest.raises(Raised, match="setting RNDV_THRESH to 'soon' failed") as raised:
        processes[0]("mpool.Runtime([btl.Ucx(config={'UCX_RNDV_THRESH': 'soon'})])")
    assert raised.value.kind == "UnavailableError"


@pytest.mark.parametrize(
    ("nbytes", "room", "outcome"),
    [
        (128 * KiB, 14, (None, 2, 14)),
        (512 * KiB, 8, (None, 3, 6)),
        (64 * KiB, -1, (errno.EIO, 4, 13)),
        (64 * MiB, -1, (errno.EIO, 4, 3)),
    ],
    ids=["full", "full-large", "broken", "broken-large"],
)
def test_an_io_error_evicts_a_little_and_is_tried_again(processes, nbytes, room, outcome):
    assert processes[0]("register_through_io_errors(nbytes, room)", nbytes=nbytes, room=room) == outcome


def test_address_zero_is_refused_since_ucx_would_allocate(processes):
    target, _ = processes
    target("component = btl.Ucx(); (device,) = component.open()")
    with pytest.raises(Raised, match=r"cannot register 4096 bytes at 0x0.*Invalid parameter"):
        target("device.register(btl.Request(0, 4096, btl.Access.ALL))")
    target("device.close(); component.close()")
