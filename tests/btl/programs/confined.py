"""Uses a transport under a limit or a filter:  confined.py TRANSPORT CASE [NUMBER ...]"""

import ctypes
import mmap
import os
import resource
import sys
from pathlib import Path

import btl
from confining import block_system_call

component = btl.find(sys.argv[1])
memory = mmap.mmap(-1, 16 << 20, flags=mmap.MAP_PRIVATE)
memory.madvise(mmap.MADV_NOHUGEPAGE)
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))


def become_a_user(limit):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    if os.geteuid() == 0:
        # A user of its own, because io_uring's count is shared by a user's processes.
        os.setuid(3_000_000 + os.getpid())
    sys.meta_path.clear()  # Such a user may be unable to read the folders that Python imports from.
    del sys.modules["resource"]  # This program has imported it, and another need not have.


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except btl.TransportError as error:
        print(type(error).__name__, error.status, error)


def pass_the_limit(limit):
    become_a_user(limit)
    (device,) = component.open()
    device.register(btl.Request(address, limit * 3 // 4, 1))
    attempt(device.register, btl.Request(address + limit, limit // 2, 1))


def register_with_no_allowance():
    become_a_user(0)
    attempt(lambda: component.open()[0].register(btl.Request(address, 4096, 1)))


def open_and_leave_no_descriptor():
    attempt(component.open)
    assert not os.path.lexists("/proc/self/fd/3")


def open_with_a_filter(number, error):
    block_system_call(number, error)
    open_and_leave_no_descriptor()


def open_with_no_descriptor_left():
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    open_and_leave_no_descriptor()


def count_locks_in_a_child():
    request = btl.Request(address, 4096, 1)
    component.open()[0].register(request)
    if os.fork() == 0:
        (device,) = btl.find("mlock").open()
        device.deregister(device.register(request))
        print(Path("/proc/self/status").read_text().split("VmLck:")[1].split()[0])
    else:
        os.wait()


globals()[sys.argv[2]](*map(int, sys.argv[3:]))
