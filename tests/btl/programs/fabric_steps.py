"""What the statements of a `Driven` process can use: a few helpers, and the tests' longer steps."""

import contextlib
import ctypes
import errno
import itertools
import mmap
import os
import random
import resource
import signal
import sys
import threading
import time
import warnings
import weakref
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

import btl
import mpool

KiB, MiB = 1 << 10, 1 << 20
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_size_t
libc.mmap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]


def fresh(nbytes, seed=None):
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    if seed is not None:
        memory[:] = random.Random(seed).randbytes(nbytes)
    return memory


def address_of(memory):
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def remap(memory, seed=None):
    "New pages at the same address."
    address, flags = address_of(memory), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x10
    assert libc.mmap(address, len(memory), mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) == address
    if seed is not None:
        memory[:] = random.Random(seed).randbytes(len(memory))


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def helpers():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("btl")]


class Foreign:
    "An array of another library, which offers only DLPack."

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def adopt_a_domain(provider):
    owner = mpool.Runtime([btl.Ofi(providers=provider, domains="lo")])
    theirs, memory = owner.pool().device, fresh(4096)

    def put_to_self(pool, data):
        with btl.Endpoint(pool) as endpoint, pool.register(memory) as held:
            endpoint.put(data, endpoint.expose(held))
        assert memory[: len(data)] == data

    with mpool.Runtime([btl.Ofi.adopt(theirs.domain, info=theirs.info)], report=None) as runtime:
        put_to_self(runtime.pool(), b"adopted")
        runtime.alloc(100)
    put_to_self(owner.pool(), b"still open")
    bare = mpool.Runtime([btl.Ofi.adopt(ctypes.c_void_p(theirs.domain))])
    bare.pool().register(memory).release()
    return owner, theirs, bare


def open_and_close_everything():
    ofi = btl.Ofi(providers="tcp,shm", domains="lo")
    with mpool.Runtime([ofi]) as runtime:
        kept = [btl.Endpoint(pool) for pool in runtime.pools.values()]
        kept.append(btl.NameServer(ofi, "job", secret="s" * 16, port=0))
        assert len(helpers()) == 3
    return kept, len(os.listdir("/proc/self/fd")), helpers()


def put_from_each_kind_of_source(pool, endpoint, window):
    data = random.Random(1).randbytes(MiB)
    with pool.alloc(1000) as block, pool.register(data[1000:5000]) as held:
        block.view()[:] = data[:1000]
        endpoint.put(block, window)
        endpoint.put(held, window[1000:5000])
    endpoint.put(memoryview(data)[5000:], window[4000:][1000:])


def put_from_four_threads(endpoint, window):
    data = memoryview(fresh(MiB, 1))

    def put_every_fourth(first):
        starts = range(first * 8 * KiB, MiB, 32 * KiB)
        for transfer in [endpoint.start_put(data[at : at + 8 * KiB], window[at:]) for at in starts]:
            transfer.wait()

    threads = [threading.Thread(target=put_every_fourth, args=[first]) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def get_into_memory_that_is_given_up(kind, pool, endpoint, window):
    is_alive = None
    if kind == "block":
        target = pool.alloc(MiB)
        address, end = target.address, target.free
    else:
        memory = fresh(MiB)
        target, is_alive = pool.register(memory), weakref.ref(memory)
        address, end = target.address, target.release
        del memory
    transfer = endpoint.start_get(target, window, timeout=0.1)
    end()
    return transfer, address, is_alive


def unload_while_threads_transfer(runtime, endpoint, window):
    errors, counts = [], [0] * 3

    def keep_going(index):
        try:
            while True:
                (endpoint.get if index else endpoint.put)(fresh(64 * KiB), window)
                counts[index] += 1
        except Exception as error:
            errors.append(type(error).__name__)

    threads = [threading.Thread(target=keep_going, args=[index]) for index in range(3)]
    for thread in threads:
        thread.start()
    until(lambda: min(counts) > 5)
    runtime.unload("ofi")
    for thread in threads:
        thread.join()
    return errors


def put_from_a_forked_child(runtime, endpoint, window):
    endpoint.put(b"connect", window)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        try:
            endpoint.put(b"child", window)
        except btl.TransportError as error:
            endpoint.close()
            runtime.finalize()
            os._exit(0 if "parent process" in str(error) else 2)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


def terminate_a_forked_child():
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    return os.waitpid(child, 0)[1]


def put_with_no_descriptor_left(pool, endpoint, window):
    memory, limits = fresh(MiB, 1), resource.getrlimit(resource.RLIMIT_NOFILE)
    endpoint.put(bytes(8), window)
    with pool.register(memory):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            endpoint.put(memory, window, timeout=10)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def interrupt_each_point_of_a_submit(endpoint, memory, held, window):
    waiting, engine = endpoint.start_get(memory, window, timeout=600), endpoint._engine
    for point in range(8):
        countdown = itertools.count(point, -1)

        def interrupt(frame, event, _, countdown=countdown):
            is_inside = "submit" in (frame.f_code.co_name, frame.f_back.f_code.co_name)
            if is_inside and event in ("call", "c_return") and next(countdown) == 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            endpoint.start_get(memory, window, timeout=0.01)
        sys.setprofile(None)
        until(lambda: sum(not each.is_done() for each in list(engine._transfers)) == 1)
        assert engine.uses(held.key)
    return not waiting.done


def stop_serving():
    "Holds this process's endpoints still, until the function that it returns is called."
    from btl._transports.ofi.lane import Lane

    progress, is_still, may_go = Lane.progress, threading.Event(), threading.Event()

    def wait(lane):
        is_still.set()
        may_go.wait()
        Lane.progress = progress
        return progress(lane)

    Lane.progress = wait
    assert is_still.wait(20)
    return may_go.set


def stall_in_a_get(endpoint, window, peer):
    "Stops the peer once a get's first byte is here, with another get and a put behind it."
    from btl._transports.ofi.lane import Lane

    target, progress = fresh(window.nbytes), Lane.progress

    def stop_the_peer(lane):
        yield from progress(lane)
        if target[0]:
            os.kill(peer, signal.SIGSTOP)
            Lane.progress = progress

    Lane.progress = stop_the_peer
    transfers = [endpoint.start_get(target, window)]
    until(lambda: Lane.progress is progress)
    transfers += [endpoint.start_get(fresh(MiB), window), endpoint.start_put(fresh(32 * MiB), window[MiB:])]
    until(lambda: all(transfer._state.in_flight for transfer in transfers))
    return transfers


def open_with_efa_direct_listed_first():
    "Gives the fabrics that were opened, and what a domain offers if it is adopted as efa-direct."
    from btl._transports.ofi import abi, component

    library, offers, opened = abi.LIBRARY.load(), component._offers, []
    open_fabric = library.fi_fabric

    def as_efa_direct(info):
        copy = library.fi_dupinfo(info)
        libc.strdup.restype = c_void_p
        abi.fi_info.from_address(copy).fabric_attr.contents.name = libc.strdup(b"efa-direct")
        return copy

    @contextlib.contextmanager
    def with_efa_direct():
        with offers() as found:
            yield [*map(as_efa_direct, found), *found]

    def note_and_open(attributes, *rest):
        opened.append(attributes.contents.name)
        return open_fabric(attributes, *rest)

    component._offers, library.fi_fabric = with_efa_direct, note_and_open
    with mpool.Runtime([btl.Ofi(providers="tcp", domains="lo")]) as runtime:
        device = runtime.pool().device
        with mpool.Runtime([btl.Ofi.adopt(device.domain, info=as_efa_direct(device.info))]) as adopter:
            return opened, adopter.pool().device.capabilities


def register_above_a_cache(has_bypass):
    "Adopts a tcp domain that chooses its keys, and that gives the same region again for the same address."
    from btl._transports.ofi import abi

    (owner,) = btl.Ofi(providers="tcp", domains="lo").open()
    domain, cached, users = abi.fid_domain.from_address(owner.domain), {}, []
    real_register = domain.mr.contents.reg

    def register(_, address, nbytes, access, offset, key, flags, result, context):
        if flags and not has_bypass:
            return -errno.EINVAL
        if flags or address not in cached:
            assert not real_register(owner.domain, address, nbytes, access, offset, key, 0, result, context)
            if not flags:
                cached[address] = result[0]
        else:
            result[0] = cached[address]
        users.append(result[0])
        return 0

    table = abi.fi_ops_mr(reg=type(real_register)(register))
    copy = abi.fid_domain(domain.fid, domain.ops, ctypes.pointer(table))
    abi.fi_info.from_address(owner.info).domain_attr.contents.mr_mode |= abi.FI_MR_PROV_KEY
    abi.close = lambda region, _: users.remove(region)
    with mpool.Runtime([btl.Ofi.adopt(ctypes.addressof(copy), info=owner.info)], cache="off") as runtime:
        pool, memory = runtime.pool(), fresh(4096)
        with pool.register(memory) as first, pool.register(memory) as second:
            assert first.key != second.key
            remotes = {first.key.remote, second.key.remote}
        offered = pool.device.capabilities
    return {"remote keys": len(remotes), "revocation": "revocation" in offered, "left open": len(users)}


def load_ucx_peer(path):
    ucx = ctypes.CDLL(path)
    ucx.open_context.restype = ucx.open_worker.restype = c_void_p
    ucx.open_worker.argtypes = ucx.ucp_worker_progress.argtypes = ucx.ucp_worker_destroy.argtypes = [c_void_p]
    ucx.worker_address.argtypes = [c_void_p, c_void_p, c_size_t]
    ucx.put.argtypes = [c_void_p] * 5 + [c_size_t]
    return ucx


def count_cleanups(ucx):
    from btl._transports.ucx import LIBRARY

    library, cleaned = LIBRARY.load(), []
    cleanup, library.ucp_cleanup = library.ucp_cleanup, lambda context: cleaned.append(cleanup(context))
    mpool.Runtime([btl.Ucx.adopt(ucx.open_context())]).finalize()
    counts = [len(cleaned)]
    mpool.Runtime("ucx").finalize()
    library.ucp_cleanup = cleanup
    return [*counts, len(cleaned)]


def register_through_io_errors(nbytes, room):
    """With 16 regions of 64 KiB idle, ucp_mem_map gives UCS_ERR_IO_ERROR while more than `room` regions exist.

    Returns the error's status if there was one, the number of tries, and the number of regions left.
    """
    from btl._transports import ucx

    library, tries, status = ucx.LIBRARY.load(), [], None
    mem_map, buffers = library.ucp_mem_map, [fresh(64 * KiB) for _ in range(16)]
    with mpool.Runtime("ucx") as runtime:
        pool = runtime.pool()
        for buffer in buffers:
            pool.register(buffer, cache="manual").release()
        regions = pool.device._state.regions

        def refuse(*arguments):
            tries.append(len(regions))
            return ucx.UCS_ERR_IO_ERROR if len(regions) > room else mem_map(*arguments)

        library.ucp_mem_map = refuse
        try:
            pool.register(fresh(nbytes), cache="off").release()
        except mpool.RegistrationError as error:
            status = error.status
        finally:
            library.ucp_mem_map = mem_map
        return status, len(tries), len(regions)


def load_rdma_peer(path):
    rdma = ctypes.CDLL(path)
    rdma.open_pd.restype = rdma.open_qp.restype = c_void_p
    rdma.close_pd.argtypes = rdma.open_qp.argtypes = rdma.close_qp.argtypes = rdma.number_of.argtypes = [
        c_void_p
    ]
    rdma.connect_to.argtypes = [c_void_p, c_int]
    rdma.rdma_write.argtypes = [c_void_p, c_uint64, c_uint32, c_uint32, c_uint64, c_uint32]
    rdma.rdma_write.restype = c_char_p
    return rdma


def write_over_rdma(rdma, pool, qp, nbytes, seed, address, rkey):
    with pool.register(random.Random(seed).randbytes(nbytes)) as source:
        return rdma.rdma_write(qp, source.address, nbytes, source.key.local, address, rkey).decode()
