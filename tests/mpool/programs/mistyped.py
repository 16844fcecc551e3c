"""mypy must object to exactly the lines that end in a comment. It is never run."""

import btl
import mpool
import mpool.prometheus


def correct(runtime: mpool.Runtime) -> int:
    mpool.Runtime("uring", cache="owner", max_bytes="64 MiB", max_regions=None, checking=True)
    btl.from_functions("nic", id, id, alignment=1, threading="concurrent", memory=("host", "cuda"))
    runtime.pool().register(b"", cache="off", label="weights").release()
    mpool.prometheus.Collector(runtime)
    return runtime.stats().hits + runtime.stats()["misses"] + sum(row.count for row in runtime.inventory())


def mistaken(runtime: mpool.Runtime) -> None:
    pool = runtime.pool()
    mpool.Runtime(cache="of")  # A mode.
    mpool.Runtime(max_byte=1)  # A setting.
    mpool.Runtime(huge_pages=True)  # A setting's type.
    pool.register(b"", cache="of")  # A mode.
    pool.register_range(0, 1, cache="of")  # A mode.
    pool.register_many([b""], cache="of")  # A mode.
    print(pool.stats().hitz)  # A figure.
    print(runtime.inventory()[0].state == "idel")  # A state.
    btl.from_functions("nic", id, id, overlaps=False)  # A trait.
    btl.from_status_functions("nic", max, id, threading="any")  # A trait's value.
    btl.Simulated("sim", alignement=1)  # A trait.
    btl.Device("0", keep_idel=False)  # A trait.
