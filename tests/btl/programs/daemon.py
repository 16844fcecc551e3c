"""Uses something that keeps a descriptor, closes every descriptor as a daemon does, and goes on with its own files.

It prints the errors that it gets, and fails if any of its files was written to, read, changed or closed.
"""

import contextlib
import gc
import os
import select
import socket
import sys
import threading
import time
import warnings
from array import array

from fabric_steps import MiB, address_of, fresh, until

import btl
import mpool
from btl._transports.uring.ring import Ring
from btl._transports.uring.slots import SlotTable
from mpool._base.libc import memory_file

NUMBERS = range(3, 40)


def pinned_kib():
    with open("/proc/self/status") as status:
        return int(next(line for line in status if line.startswith("VmPin")).split()[1])


@contextlib.contextmanager
def refused():
    try:
        yield
    except (btl.TransportError, mpool.MpoolError) as error:
        print(error)
    else:
        raise AssertionError("it was not refused")


def uring():
    runtime, memory, errors = mpool.Runtime("uring"), fresh(MiB), []
    pool, (source, sink) = runtime.pool(), os.pipe()
    held = pool.register(memory, cache="off")

    def read():
        with refused():
            pool.device.read_fixed(source, held.address, 1, held.key, offset=-1)
        errors.append(None)

    keeper = os.dup2(sink, 100)  # Without a writer the read would end by itself.
    (reader := threading.Thread(target=read)).start()
    until(lambda: pool.device._results)
    with pool.device._lock:
        yield
    reader.join()
    assert errors
    with refused():
        pool.register(fresh(MiB), cache="off")
    with refused():
        pool.device.write_fixed(keeper, held.address, 1, held.key)
    held.release()
    assert runtime.finalize().ok


def idle_uring():
    runtime = mpool.Runtime("uring")
    held = runtime.pool().register(fresh(MiB), cache="off")
    yield
    held.release()
    assert runtime.finalize().ok


def verbs():
    btl.Verbs.probe = lambda self: None
    return fabric(btl.Verbs())


def ucx():
    return fabric(btl.Ucx())


def ofi():
    return fabric(btl.Ofi(providers="tcp", domains="lo"))


def fabric(component):
    runtime = mpool.Runtime([component])
    held = runtime.pool().register(fresh(MiB), cache="off")
    yield
    with refused():
        runtime.pool().register(fresh(MiB), cache="off")
    if component.name == "ofi":
        with refused():
            btl.Endpoint(runtime.pool())
    held.release()
    assert runtime.finalize().ok


def endpoint():
    runtime = mpool.Runtime([btl.Ofi(providers="tcp", domains="lo")], report=None)
    served = btl.Endpoint(runtime.pool())
    time.sleep(0.05)
    yield
    with refused():
        served.close()
    runtime.finalize()


def name_server():
    server = btl.NameServer(btl.Simulated("fabric"), "job", secret="s" * 16, port=0)
    client = socket.create_connection(("127.0.0.1", server.port))
    client.recv(1)
    client.detach()
    yield
    server.close()


def shared_block():
    runtime = mpool.Runtime("mlock", shared=True)
    block = runtime.alloc(100)
    block.share()
    yield
    with refused():
        block.share()
    block.free()
    assert runtime.finalize().ok


def recording():
    runtime = mpool.Runtime("mlock")
    yield
    with warnings.catch_warnings(record=True) as caught:
        runtime.alloc(100).free()
        assert runtime.finalize().ok
    print(*(warning.message for warning in caught))


def own_files():
    for number in NUMBERS:
        assert memory_file("own") == number
    yield
    assert not any(os.fstat(number).st_size for number in NUMBERS)


def own_eventfds():
    for number in NUMBERS:
        assert os.eventfd(5, os.EFD_NONBLOCK) == number
    yield
    assert all(os.eventfd_read(number) == 5 for number in NUMBERS)


def own_sockets():
    ends = [end for _ in NUMBERS[::2] for end in socket.socketpair()]
    yield
    assert not select.select(ends, [], [], 0)[0]


def own_rings():
    """Another ring under the old number takes the same calls, so only the kernel's list shows a stray one."""
    page, rings = fresh(4096), [Ring() for _ in range(8)]
    for ring in rings:
        ring.open()
        assert SlotTable(ring).fill(address_of(page), 4096, array("Q", [0, 0, 0])) == 0
    yield
    for ring in rings:
        with open(f"/proc/self/fdinfo/{ring.descriptor.fileno()}") as listing:
            assert f"{address_of(page):#x}/4096" in listing.read()


user, files = (globals()[name]() for name in sys.argv[1:])
next(user)
os.closerange(3, 100)
next(files)
next(user, None)
del user
gc.collect()
next(files, None)
until(lambda: pinned_kib() < 1024)
