"""`nixl_receive.py TRAITS CACHE` reads into 300 fresh tensors with real NIXL, holding eight at a time.

TRAITS is JSON. It prints how each transfer ended.
"""

import collections
import json
import os
import random
import sys

os.environ.update(UCX_TLS="tcp,self", UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR", OMP_NUM_THREADS="1")

import torch
from nixl_cu12 import nixl_agent

import btl
import mpool

receiver, sender = nixl_agent("receiver"), nixl_agent("sender")
source = torch.randint(1, 256, (2_000_000,), dtype=torch.uint8)
sender.register_memory([(source.data_ptr(), source.nbytes, 0, "")], "DRAM")
peer = receiver.add_remote_agent(sender.get_agent_metadata())


def register(request):
    return receiver.register_memory([(request.address, request.nbytes, 0, "")], "DRAM")


def read_into(tensor):
    local, remote = (
        receiver.get_xfer_descs([(each.data_ptr(), tensor.nbytes, 0)], "DRAM") for each in (tensor, source)
    )
    transfer = receiver.initialize_xfer("READ", local, remote, peer)
    state = receiver.transfer(transfer)
    while state == "PROC":
        state = receiver.check_xfer_state(transfer)
    transfer.release()
    return state if torch.equal(tensor, source[: len(tensor)]) else "wrong bytes"


traits = json.loads(sys.argv[1])
transport = btl.from_functions("nixl", register, receiver.deregister_memory, **traits)
pool = mpool.Runtime([transport], cache=sys.argv[2]).pool()
rng, held, outcomes = random.Random(0), [], collections.Counter()
for _ in range(300):
    tensor = torch.zeros(rng.randrange(100_000, len(source)), dtype=torch.uint8)
    held.append(pool.register(tensor, whole="by_address" not in traits))
    try:
        outcomes[read_into(tensor)] += 1
    except Exception as error:
        outcomes[str(error)] += 1
    if len(held) > 8:
        held.pop(rng.randrange(9)).release()
print(json.dumps(outcomes), flush=True)
os._exit(0)  # This NIXL wheel crashes in its own exit handlers on a machine with no GPU.
