"""NIXL behind the cache, on the CPU: two agents move rows of an array. Needs `pip install --no-deps nixl-cu12`."""

import os

os.environ.setdefault("UCX_TLS", "tcp,self")
os.environ.setdefault("UCX_NET_DEVICES", "lo")

import numpy
from nixl_cu12 import nixl_agent

import btl
import mpool


def transport_of(agent):
    def register(request):
        return agent.register_memory([(request.address, request.nbytes, 0, "")], "DRAM")

    # NIXL finds a transfer's region by its address, and fails if there are several or the range spans two.
    return btl.from_functions(agent.name, register, agent.deregister_memory, by_address=True)


def main():
    sender, receiver = nixl_agent("sender"), nixl_agent("receiver")
    source, target = numpy.random.default_rng(0).random((8, 4096)), numpy.zeros((8, 4096))
    with mpool.Runtime([transport_of(sender), transport_of(receiver)]) as runtime:
        sending, receiving = runtime.pool("sender:0"), runtime.pool("receiver:0")
        with receiving.register(target) as there:
            peer = sender.add_remote_agent(receiver.get_agent_metadata())
            for index, row in enumerate(source):
                with sending.register(row) as here:
                    local = sender.get_xfer_descs([(here.address, here.nbytes, 0)], "DRAM")
                    remote = sender.get_xfer_descs(
                        [(there.address + index * row.nbytes, row.nbytes, 0)], "DRAM"
                    )
                    transfer = sender.initialize_xfer("WRITE", local, remote, peer)
                    state = sender.transfer(transfer)
                    while state == "PROC":
                        state = sender.check_xfer_state(transfer)
                    transfer.release()
            sender.remove_remote_agent(peer)
        stats = sending.stats()
    print(f"arrived: {(source == target).all()}; {stats.misses} miss, {stats.hits} hits", flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # This NIXL wheel crashes in its own exit handlers on a machine with no GPU.
