"""The throughput of examples/nixl_transfer.py, against the same written on NIXL alone: with no cache, and with a dict.

A step fetches the model's weights and one strided KV page from the other process, and writes them back. With fresh
tensors, both sides have new weights at every step. The large weights are four of 2 MiB. The three ways take turns, and
each figure is a median. No agent has a progress thread, since six would fight for the cores. UCX pins nothing on
loopback, so registering is cheap here.
"""

import itertools
import multiprocessing
import random
import statistics
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "examples"))

from nixl_transfer import new_kv, new_model, nixl_agent, torch  # isort: skip

from dict_cache import DictCache
from measuring import MiB, row
from nixl_cu12 import nixl_agent_config

import btl
import mpool

SECONDS_EACH = 5
STEPS_A_TURN = 10


class Ours:
    def __init__(self, agent):
        self.agent, self.nixl = agent, btl.Nixl(agent)
        self.pool = mpool.Runtime([self.nixl]).pool()

    def describe(self, weights, kv):
        return self.nixl.describe([*map(self.pool.pin, weights), self.pool.pin(kv[:, :, 7])])

    def move(self, operation, weights, kv, message):
        move = self.nixl.get if operation == "READ" else self.nixl.put
        move([*map(self.pool.pin, weights), self.pool.pin(kv[:, :, 7])], message)

    def end_step(self):
        pass


class WithADict:
    """Sends NIXL's metadata only after a register, and has the peer reload only after a deregister."""

    def __init__(self, agent):
        self.agent, self.cache = agent, DictCache(self.register, self.deregister)
        self.has_registered, self.version, self.peer, self.loaded = False, 0, None, None

    def register(self, address, nbytes):
        self.has_registered = True
        return self.agent.register_memory([(address, nbytes, 0, "")], "DRAM")

    def deregister(self, key):
        self.version += 1
        self.agent.deregister_memory(key)

    def runs(self, weights, kv):
        for tensor in [*weights, kv]:
            self.cache.key_of(tensor)
        page, step = kv[0, 0, 7], kv[0, 0].nbytes
        runs = [(page.data_ptr() + offset, page.nbytes, 0) for offset in range(0, kv.nbytes, step)]
        return [(tensor.data_ptr(), tensor.nbytes, 0) for tensor in weights] + runs

    def describe(self, weights, kv):
        runs = self.runs(weights, kv)
        metadata, self.has_registered = self.has_registered and self.agent.get_agent_metadata(), False
        return runs, metadata, self.version

    def move(self, operation, weights, kv, message):
        runs, metadata, version = message
        if metadata and operation == "READ":  # The write that follows has the same message.
            if self.peer and version != self.loaded:
                self.agent.remove_remote_agent(self.peer)
            self.peer, self.loaded = self.agent.add_remote_agent(metadata), version
        local, remote = (self.agent.get_xfer_descs(each, "DRAM") for each in (self.runs(weights, kv), runs))
        handle = self.agent.initialize_xfer(operation, local, remote, self.peer)
        state = self.agent.transfer(handle)
        while state == "PROC":
            state = self.agent.check_xfer_state(handle)
        handle.release()
        assert state == "DONE"

    def end_step(self):
        pass


class WithNoCache(WithADict):
    def end_step(self):
        for place in list(self.cache.entries):
            self.cache.remove(place)


class Side:
    """Each way has tensors of its own, and an agent."""

    def __init__(self, kind, role):
        self.way = kind(nixl_agent(f"{role} {kind.__name__}", nixl_agent_config(enable_prog_thread=False)))
        self.kv = new_kv()
        self.weights = {
            "small": [each.detach() for each in new_model().parameters()],
            "large": [torch.ones(2 * MiB // 4) for _ in range(4)],
        }

    def tensors(self, size, age):
        if age == "fresh":
            self.weights[size] = [each.clone() for each in self.weights[size]]
        return self.weights[size], self.kv


def sides(role):
    return [Side(kind, role) for kind in (Ours, WithNoCache, WithADict)]


def serve(pipe):
    every = sides("server")
    while order := pipe.recv():
        number, case, stamp = order
        side = every[number]
        weights, kv = side.tensors(*case)
        weights[-1][-1] = stamp
        pipe.send(side.way.describe(weights, kv))
        while not pipe.poll():
            side.way.agent.get_new_notifs()
        pipe.recv()
        assert weights[-1][-1] == -stamp, "the put did not arrive"
        side.way.end_step()


def step(pipe, number, side, case, stamp):
    started = time.perf_counter()
    pipe.send((number, case, stamp))
    (weights, kv), message = side.tensors(*case), pipe.recv()
    side.way.move("READ", weights, kv, message)
    assert weights[-1][-1] == stamp, "the get did not arrive"
    weights[-1][-1] = -stamp
    side.way.move("WRITE", weights, kv, message)
    pipe.send(None)
    side.way.end_step()
    return time.perf_counter() - started


def main():
    pipe, far_end = multiprocessing.Pipe()
    server = multiprocessing.get_context("spawn").Process(target=serve, args=[far_end], daemon=True)
    server.start()
    far_end.close()
    every, chance = sides("worker"), random.Random(0)
    for case in itertools.product(("small", "large"), ("reused", "fresh")):
        nbytes = 2 * sum(each.nbytes for each in [*every[0].weights[case[0]], every[0].kv[:, :, 7]])
        step(pipe, 0, every[0], case, 1)  # The server may still be starting.
        seconds, deadline = [[] for _ in every], time.monotonic() + SECONDS_EACH
        while time.monotonic() < deadline:
            # The scheduler favours a process that has just slept, so no way always follows the same one.
            for number, side in chance.sample(list(enumerate(every)), len(every)):
                # A turn is timed whole, so that it has its share of the steps that reload.
                turn = [step(pipe, number, side, case, 2 + stamp) for stamp in range(STEPS_A_TURN)]
                seconds[number].append(statistics.mean(turn))
        ours, *others = (nbytes / MiB / statistics.median(each) for each in seconds)
        for name, theirs in zip(("no cache", "a dict cache"), others, strict=True):
            row(f"NIXL on loopback, {' '.join(case)} tensors, against {name}", ours, theirs, "MiB/s")
    pipe.send(None)
    server.join()


if __name__ == "__main__":
    with torch.no_grad():
        main()
