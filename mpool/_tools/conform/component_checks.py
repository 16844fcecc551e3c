"""Checks of a component's life, from open to unload. Each returns what it saw, or raises `Fault`."""

import contextlib
import os
import threading
import warnings

import btl
from btl._spi import library_path
from leakcheck._spi import counted, format_size, pinned_bytes, read
from mpool._api.runtime import Runtime
from mpool._base.caller import warn
from mpool._base.errors import LimitError
from mpool._tools.common.isolation import Beacon, Died, run_isolated
from mpool._tools.common.threads import threads
from mpool._tools.conform.bench import Bench, Fault, Remark, Untestable, must_succeed, settled

_CYCLES = 3


def opening(bench: Bench) -> str:
    bench.open()
    layout = ", ".join(f"{device.name} ({counted(device.active_ports, 'port')})" for device in bench.devices)
    bench.close()
    return f"{counted(len(bench.devices), 'device')}: {layout}" if layout else "it has no device"


def reopening(bench: Bench) -> str:
    layouts, descriptors, pinned = [], [], []
    for cycle in range(_CYCLES + 1):
        try:
            bench.use_once()
        except (Fault, btl.UnavailableError) as error:
            raise Fault(f"{'after a close, ' * bool(cycle)}{error}") from None
        if cycle:  # The first reopening finds the library as the last use left it.
            bench.unload()
        layouts.append([device.name for device in bench.devices])
        descriptors.append(len(os.listdir("/proc/self/fd")))
        pinned.append(pinned_bytes())
    if layouts.count(layouts[0]) < len(layouts):
        raise Fault(f"it had the devices {layouts[0]} at first, and then {layouts[-1]}")
    # What a library keeps once is its own affair. What grows with every use is a leak.
    if descriptors[-1] - descriptors[0] >= _CYCLES:
        raise Fault(
            f"each open and close leaves {counted(descriptors[-1] - descriptors[-2], 'descriptor')} open"
        )
    if pinned[-1] > pinned[-2] and (left := settled(lambda: pinned_bytes() - pinned[-2])):
        raise Fault(f"each open and close leaves {format_size(left)} pinned")
    return f"opened, used and closed {_CYCLES + 1} times"


def threads_left(bench: Bench) -> str:
    before, pythons = threads(), set(threading.enumerate())

    def new() -> list[str]:
        return [name for task, name in threads().items() if task not in before]

    bench.use_once()
    if not settled(lambda: len(new())):
        return "none after close"
    kept = new()
    if started := [thread.name for thread in threading.enumerate() if thread not in pythons]:
        raise Fault(f"{counted(len(started), 'thread')} still running after close: {', '.join(started)}")
    text = f"{counted(len(kept), 'thread')} still running after close ({', '.join(sorted(set(kept)))})"
    if library_path(bench.component):
        raise Fault(f"{text}, in a library that is about to be unmapped")
    for _ in range(_CYCLES):
        bench.use_once()
    if settled(lambda: len(new()) - len(kept)) >= _CYCLES:
        raise Fault(f"{text}, and more after each use")
    raise Remark(f"{text}. Their number does not grow, and their library stays mapped")


def library_unmapped(bench: Bench) -> str:
    if (library := library_path(bench.component)) is None:
        raise Untestable("it is not a native library")
    bench.use_once()
    bench.unload()
    name = os.path.realpath(library) if "/" in library else f"/{library}"
    if os.fsencode(name) + b"\n" in read("self/maps"):
        raise Fault(
            "the library stays mapped after dlclose. Look for -z nodelete, a dlopen of itself, thread-local "
            "destructors, or C++ symbols that need -fno-gnu-unique"
        )
    return "gone from /proc/self/maps after dlclose"


def forking(bench: Bench) -> str:
    bench.open()
    probes = bench.probes()
    keys = [probe.register(probe.memory(probe.size), probe.size) for probe in probes]
    held = pinned_bytes()

    def in_child() -> str:
        try:
            with must_succeed("after_fork"):
                bench.component.after_fork()
        except Fault as fault:
            return str(fault)
        return ""

    if complaint := run_isolated(in_child, Beacon.shared(), timeout=5):
        raise Fault(f"after_fork {complaint.how}" if isinstance(complaint, Died) else complaint)
    if pinned_bytes() < held:
        raise Fault("after_fork, in a child, unpinned its parent's regions")
    for probe, key in zip(probes, keys, strict=True):
        probe.deregister(key, "a key from before a fork")
    bench.close()
    return "a forked child leaves its parent's regions alone"


def under_a_runtime(bench: Bench) -> str:
    # The one below replaces the runtime's own warning, which has no remedy. The filter ends with this child.
    warnings.filterwarnings("ignore", ".* has no active port, so it was unloaded", RuntimeWarning)
    with must_succeed("a runtime's use of it"), Runtime([bench.component], report=None) as runtime:
        if not any(pool.device.active_ports for pool in runtime.pools.values()):
            warn(
                f"{bench.component.name} has no active port, so a runtime unloads it. Bring a port up, or have "
                "open return a device with active_ports of 1 or more. In C, that field is 0 unless you set it"
            )
        usable = [pool for pool in runtime.pools.values() if pool.state != "detached"]
        pools = [pool for pool in usable if "host" in pool.device.memory]
        for pool in pools:
            with contextlib.suppress(LimitError):
                pool.register(bytearray(1)).release()
                pool.alloc(64).free()
                pool.register(bytearray(1), permanent=True)
    if errors := runtime.finalize().errors:
        raise Fault(errors[0].message)
    if not pools:
        raise Untestable("it has no usable pool for host memory")
    return f"{counted(len(pools), 'pool')} used, and finalized with regions held"
