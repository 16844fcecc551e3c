"""Each MPI rank puts an array into the next rank's memory. MPI carries the keys, and libfabric the data.

    leakcheck mpirun -n 4 python examples/mpi_ring.py

Across hosts, where each rank needs a leakcheck of its own:

    mpirun -n 4 leakcheck -q --error-exitcode=0 --report-dir=reports python examples/mpi_ring.py --domain eth0
    leakcheck --merge --expect-reports=4 reports

Add `--leak RANK` to see a report name that rank and its host.
"""

import argparse
import os

import numpy as np

import btl
import mpool

COUNT = 1 << 18


def message_from(rank):
    return np.arange(COUNT, dtype="int32") * (rank + 1)


def pass_around(world, pool, endpoint, *, leak):
    inbox = pool.alloc(4 * COUNT)
    windows = world.allgather(bytes(endpoint.expose(inbox)))
    following, preceding = (world.rank + 1) % world.size, (world.rank - 1) % world.size

    endpoint.put(message_from(world.rank), btl.Window.from_bytes(windows[following]))
    world.Barrier()  # A put returns once it has landed, so after this every inbox is full.

    if not np.array_equal(inbox.array("int32"), message_from(preceding)):
        raise SystemExit(f"rank {world.rank} received the wrong data")
    print(f"rank {world.rank} received {inbox.nbytes} bytes from rank {preceding} over {pool.name}\n", end="")
    if not leak:
        inbox.free()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--provider", default="tcp", help="libfabric's provider (default: tcp)")
    parser.add_argument("--domain", default="lo", help="the interface or adapter (default: lo, for one host)")
    parser.add_argument("--leak", type=int, metavar="RANK", help="this rank never frees its inbox")
    options = parser.parse_args()
    if options.domain == "lo":
        os.environ.setdefault("OMPI_MCA_btl_tcp_if_include", "lo")

    # MPI starts on import. It goes first, so that a UCX or libfabric of its own gets its usual settings.
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    with mpool.Runtime([btl.Ofi(providers=options.provider, domains=options.domain)]) as runtime:
        pool = runtime.pool()
        with btl.Endpoint(pool) as endpoint:
            pass_around(world, pool, endpoint, leak=world.rank == options.leak)


if __name__ == "__main__":
    main()
