"""The verbs transport on Soft-RoCE. The bytes that landed, and the kernel's list of regions, are the oracles."""

import contextlib
import json
import random
import zlib
from pathlib import Path

import pytest

from driven import Driven, Raised
from support import KiB, compile_c, run

pytestmark = pytest.mark.slow

SIZE = 256 * KiB
OPEN = "runtime = mpool.Runtime('verbs', report=None); pool = runtime.pool()"


def kernel_lists(kind):
    result = run(["rdma", "-j", "resource", "show", kind])
    assert result.returncode == 0, result.stderr
    return [entry for entry in json.loads(result.stdout) if "pid" in entry]


def checksum(seed=None):
    return zlib.crc32(bytes(SIZE) if seed is None else random.Random(seed).randbytes(SIZE))


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    output = tmp_path_factory.mktemp("rdma") / "peer.so"
    compile_c(Path(__file__).with_name("rdma_peer.c"), output, "-shared", "-fPIC", "-Werror", "-libverbs")
    small_queues = {"FI_UNIVERSE_SIZE": "16"}  # libfabric's default needs more than Soft-RoCE has.
    with Driven(env=small_queues) as target, Driven(env=small_queues) as writer:
        for process in (target, writer):
            process("rdma = load_rdma_peer(path)", path=str(output), SIZE=SIZE)
        yield target, writer


@pytest.fixture
def target(processes):
    yield processes[0]
    processes[0]("_ = runtime.finalize()")
    assert kernel_lists("mr") == []


@pytest.fixture
def writer(processes, target):
    numbers = [each(f"{OPEN}; qp = rdma.open_qp(pool.device.pd); rdma.number_of(qp)") for each in processes]
    for process, peer in zip(processes, reversed(numbers), strict=True):
        assert process("rdma.connect_to(qp, peer)", peer=peer) == 0
    yield processes[1]
    for process in processes:
        assert (
            process("assert not rdma.close_qp(qp); report = runtime.finalize(); report.ok or str(report)")
            is True
        )


def write_through_the_cache(target, writer, seed, cache="auto"):
    where = target("held = pool.register(memory, cache=cache); held.address, held.key.remote", cache=cache)
    assert writer("write_over_rdma(rdma, pool, qp, SIZE, seed, *where)", seed=seed, where=where) == "success"
    return target("held.release(); zlib.crc32(memory)")


def test_a_write_lands_after_a_remap(target, writer):
    target("memory = fresh(SIZE)")
    assert write_through_the_cache(target, writer, 1) == checksum(1)
    assert write_through_the_cache(target, writer, 2) == checksum(2)
    target("remap(memory)")
    assert write_through_the_cache(target, writer, 3) == checksum(3)
    assert target("stats = pool.stats(); stats.hits, stats.misses, stats.invalidations") == (1, 2, 1)


def test_without_the_monitor_that_write_reports_success_and_is_lost(target, writer):
    target("memory = fresh(SIZE)")
    assert write_through_the_cache(target, writer, 1, "manual") == checksum(1)
    target("remap(memory)")
    assert write_through_the_cache(target, writer, 2, "manual") == checksum()


def test_a_revoked_key_cannot_change_the_target(target, writer):
    where = target(
        "memory = fresh(SIZE); held = pool.register(memory, cache='off'); held.address, held.key.remote"
    )
    target("held.release()")
    assert writer("write_over_rdma(rdma, pool, qp, SIZE, 1, *where)", where=where) == "remote access error"
    assert target("zlib.crc32(memory)") == checksum()


def test_finalizing_with_leaks_reports_them_and_leaves_no_region(target):
    target(
        f"{OPEN}; runtime.alloc(3000); held = pool.register(fresh(SIZE)); pool.register(fresh(SIZE)).release()"
    )
    assert SIZE in [region["mrlen"] for region in kernel_lists("mr")] and len(kernel_lists("mr")) >= 2
    leaks = target("sorted((leak.kind, leak.nbytes) for leak in runtime.finalize().leaks)")
    assert leaks == [("definite", 3000), ("reachable", SIZE)]
    # The process is still alive, so it is not the kernel that cleaned up.
    assert run(["rdma", "resource", "show", "mr"]).stdout == "" and kernel_lists("pd") == []
    assert target("open('/proc/self/status').read().split('VmPin:')[1].split()[0]") == "0"


@pytest.fixture
def adapter_without_a_port():
    for command in ("ip link add d1 type dummy", "rdma link add rxe1 type rxe netdev d1"):
        assert run(command.split()).returncode == 0
    yield
    for command in ("rdma link delete rxe1", "ip link delete d1"):
        assert run(command.split()).returncode == 0


def test_an_adapter_without_an_active_port_gets_an_orphaned_pool(adapter_without_a_port, target):
    states = target(
        f"{OPEN}; runtime.alloc(1 << 20); {{name: each.state for name, each in runtime.pools.items()}}"
    )
    assert states == {"verbs:rxe0": "owned", "verbs:rxe1": "orphaned"}
    assert {region["ifname"] for region in kernel_lists("mr")} == {"rxe0", "rxe1"}
    report = target("str(runtime.finalize())")
    assert "Orphaned pool verbs:rxe1" in report and "definitely lost: 1,048,576 bytes" in report


def test_an_adopted_protection_domain_is_used_and_never_freed(target):
    target("""
        pd = rdma.open_pd(b"rxe0")
        runtime = mpool.Runtime([btl.Verbs.adopt(pd)], report=None)
        block = runtime.alloc(100)
    """)
    (domain,) = kernel_lists("pd")
    assert [region["pdn"] for region in kernel_lists("mr")] == [domain["pdn"]]
    assert target("list(runtime.pools), len(runtime.finalize().leaks)") == (["verbs:rxe0"], 1)
    assert len(kernel_lists("pd")) == 1 and target("rdma.close_pd(pd)") == 0


def test_memory_that_cannot_be_pinned_is_explained(target):
    with pytest.raises(Raised, match="must be mapped"):
        target(f"{OPEN}; pool.register_range(4096, 4096)")


def test_libfabric_moves_data_over_the_adapter(processes):
    """Unlike tcp and shm, this provider has virtual addresses, keys of its own and local descriptors."""
    target, writer = processes
    for process in processes:
        process("""
            runtime = mpool.Runtime([btl.Ofi(providers="verbs")], hints={"addressing": "virtual"})
            (pool,), memory = runtime.pools.values(), fresh(SIZE)
            endpoint = btl.Endpoint(pool)
        """)
    for seed in (1, 2):
        offer = target("remap(memory); held = pool.register(memory); bytes(endpoint.expose(held))")
        writer("window = btl.Window.from_bytes(offer); remap(memory, seed)", offer=offer, seed=seed)
        assert writer(
            "endpoint.put(memory, window); remap(memory); endpoint.get(memory, window); zlib.crc32(memory)"
        ) == checksum(seed)
        assert target("held.release(); zlib.crc32(memory)") == checksum(seed)
    for process in processes:
        assert process("runtime.finalize().ok")
    assert kernel_lists("mr") == []


@pytest.mark.parametrize("is_bypassed", [True, False], ids=["bypassed", "cached"])
def test_libfabrics_own_cache_neither_repeats_our_keys_nor_outlives_them(processes, is_bypassed):
    """The second case shows that the cache is on, and what it does to a caller that does not avoid it."""
    writer = processes[1]
    start = "runtime = mpool.Runtime([btl.Ofi(providers='verbs')]); pool = runtime.pool()"
    # These settings stand for an MPI that has started the library first.
    cache = {"FI_MR_CACHE_MAX_COUNT": "1024", "FI_MR_CACHE_MONITOR": "userfaultfd", "FI_UNIVERSE_SIZE": "16"}
    with Driven(env=cache) as target:
        for process in (target, writer):
            process(f"{start}; endpoint = btl.Endpoint(pool)")
        assert target("'revocation' in pool.device.capabilities and pool.device.needs_writable")
        if not is_bypassed:
            target("pool.device._flags = 0")
        keys, offer = target("""
            memory = fresh(SIZE)
            with pool.register(memory, cache="off") as first, pool.register(memory, cache="off") as second:
                offer = len({first.key.remote, second.key.remote}), bytes(endpoint.expose(first))
            offer
        """, SIZE=SIZE)  # fmt: skip
        with pytest.raises(Raised, match="revoked") if is_bypassed else contextlib.nullcontext():
            writer("endpoint.put(fresh(SIZE, 1), btl.Window.from_bytes(offer), timeout=20)", offer=offer)
        assert (keys, target("zlib.crc32(memory)")) == ((2, checksum()) if is_bypassed else (1, checksum(1)))
        for process in (target, writer):
            assert process("runtime.finalize().ok")
        assert kernel_lists("mr") == []


def test_a_forked_child_does_not_keep_the_adapter_open(target):
    """Otherwise the kernel would keep the regions of a parent that was killed."""
    target(f"{OPEN}; held = pool.register(fresh(SIZE))")
    in_parent, in_child = target("""
        def descriptors():
            paths = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
            return sum("/uverbs" in path for path in paths)
        if (child := os.fork()) == 0:
            os._exit(descriptors())
        descriptors(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    """)
    assert in_child == in_parent - 1 and len(kernel_lists("mr")) == 1
    target("held.release()")


def test_it_conforms():
    result = run(["mpool", "conform", "verbs", "--timeout=300"], timeout=900)
    assert result.returncode == 0 and "verbs conforms" in result.stdout, result.stdout + result.stderr
