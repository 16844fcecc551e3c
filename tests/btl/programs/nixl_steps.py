"""Steps for the tests of `btl.Nixl`, on real NIXL.

The agents have no progress thread. So over TCP, a transfer stays in flight until a test lets its peer be served.
"""

import asyncio
import contextlib
import errno
import itertools
import mmap
import os
import pickle
import random
import sys
import threading
import time

os.environ.update(UCX_MODULES="^ib", NIXL_LOG_LEVEL="FATAL")

import msgspec
import numpy
from nixl_cu12 import nixl_agent, nixl_agent_config

import btl
import mpool
from btl._transports.nixl import plans
from btl._transports.nixl.description import decode, encode

_numbers = itertools.count()


class Side:
    def __init__(self, name=None):
        name = name or f"agent{next(_numbers)}"
        self.agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False))
        self.nixl = btl.Nixl(self.agent)
        self.runtime = mpool.Runtime([self.nixl])
        self.pool, self.notifications = self.runtime.pool(), []

    def describe(self, array):
        return self.nixl.describe(self.pool.pin(array))

    def replace(self, array):
        """Registers it anew at the same address, and describes that."""
        self.pool.unpin(array)
        self.pool.flush()
        return self.describe(array)

    def serve(self):
        self.notifications += itertools.chain(*self.agent.get_new_notifs().values())

    @contextlib.contextmanager
    def served(self, after=0.0):
        stop = threading.Event()

        def serve():
            stop.wait(after)
            while not stop.wait(0.0002):
                self.serve()

        (thread := threading.Thread(target=serve)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


@contextlib.contextmanager
def two_sides():
    owner, peer = Side(), Side()
    with owner.runtime, peer.runtime:
        yield owner, peer
    assert owner.runtime.finalize().ok and peer.runtime.finalize().ok


def grid(seed=0):
    return numpy.arange(24 * 40, dtype="int32").reshape(24, 40) + seed


def failure(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except Exception as error:
        return type(error).__name__, getattr(error, "status", None), str(error)


def moves_in_order(source_view, target_view):
    source, target, back = source_view(grid(1)), target_view(base := grid() * 0), source_view(grid() * 0)
    with two_sides() as (owner, peer), owner.served():
        peer.nixl.put(peer.pool.pin(source), owner.describe(target))
        peer.nixl.get(peer.pool.pin(back), owner.describe(target))
    return (source.ravel() == target.ravel()).all() and (back == source).all() and base.sum() == source.sum()


def moves_lists_and_blocks():
    first, second = grid(1), grid(2)[::2]
    with (
        two_sides() as (owner, peer),
        owner.served(),
        owner.pool.alloc(first.nbytes + second.nbytes) as block,
    ):
        with peer.pool.register(second) as registration:
            peer.nixl.put([peer.pool.pin(first), registration], owner.nixl.describe(block), notify=b"landed")
        while not owner.notifications:
            time.sleep(0.001)
        return block.array().tobytes() == first.tobytes() + second.tobytes(), owner.notifications


def counts_after_each_change():
    """The peer's loads and reloads, after each get."""
    one, two, target, counts = grid(1), grid(2), grid(), []
    with two_sides() as (owner, peer), owner.served():

        def fetch(array, description):
            peer.nixl.get(peer.pool.pin(target), description)
            assert (target == array).all()
            counts.append((peer.nixl.loads, peer.nixl.reloads))

        fetch(one, owner.describe(one))
        fetch(one, owner.describe(one))
        fetch(two, owner.describe(two))
        fetch(one, owner.replace(one))
        fetch(two, owner.replace(two))  # The reload has dropped the old one already.
        peer.agent.remove_remote_agent(owner.agent.name)
        fetch(two, owner.describe(two))
    return counts


def use_an_old_description():
    one, two = grid(1), grid(2)
    with two_sides() as (owner, peer):
        old = owner.describe(one)
        peer.nixl.load(owner.replace(one))
        peer.nixl.load(owner.describe(two))
        peer.nixl.load(owner.replace(two))
        return failure(peer.nixl.load, old)[:2], failure(owner.nixl.load, old)[:2]


def use_a_description_that_was_replaced_twice():
    """The second replacement overlaps the first, but not the oldest region."""
    array = grid()
    with two_sides() as (owner, peer):
        descriptions = []
        for row, count in [(0, 2), (20, 2), (0, 24), (10, 2), (0, 1)]:
            with owner.pool.register_range(array[row].ctypes.data, count * 160) as held:
                descriptions.append(owner.nixl.describe(held))
            peer.nixl.load(descriptions[-1])
            if len(descriptions) == 4:
                outcomes = [failure(peer.nixl.load, each) for each in descriptions]
        return [each and each[1] for each in outcomes]


def reopen_after_another_transport_reloaded():
    one, two, target = grid(1), grid(2), grid()
    owner, peer = Side(), Side()
    with owner.runtime, owner.served():
        with peer.runtime:
            peer.nixl.load(owner.describe(one))
        closed = failure(peer.nixl.load, owner.describe(one))
        with mpool.Runtime([other := btl.Nixl(peer.agent)]):
            other.load(owner.describe(two))
            other.load(owner.replace(two))
        with mpool.Runtime([peer.nixl]) as runtime:
            peer.nixl.get(runtime.pool().pin(target), owner.describe(one))
    return closed and "is closed" in closed[2], bool((target == one).all())


def peers_kept_after_many_have_gone():
    """One agent plays them all, under names of one length."""
    source, stays = grid(), Side()
    with two_sides() as (owner, peer), stays.runtime:
        old = stays.describe(source)
        peer.nixl.load(stays.replace(source))
        real, replace = decode(owner.describe(source)), msgspec.structs.replace
        for number in range(100):
            name = str(number).zfill(len(real.agent))
            names = real.agent.encode(), name.encode()
            regions = [replace(each, metadata=each.metadata.replace(*names, 1)) for each in real.regions]
            connection = real.connection.replace(*names, 1)
            peer.nixl.load(encode(replace(real, agent=name, connection=connection, regions=regions)))
            peer.agent.remove_remote_agent(name)
            owner.serve()
        return len(peer.agent.agent.known), failure(peer.nixl.load, old)[1]


def handles_kept_behind_a_stuck_transfer():
    source, first, target, stopped = grid(1), grid(), grid(), Side()
    with two_sides() as (owner, peer), stopped.runtime:
        stuck = peer.nixl.start_get(peer.pool.pin(first), stopped.describe(source))
        with owner.served():
            for _ in range(30):
                target[:] = 0
                last = peer.nixl.start_get(peer.pool.pin(target), owner.describe(source))
                while not (target == source).all():
                    peer.serve()
                    time.sleep(0.0002)
            kept = len(peer.agent.agent._posted)
            last.wait()
            peer.pool.unpin(target)
            peer.pool.flush()
        with stopped.served():
            stuck.wait()
        return kept


def repeat_with_changes():
    """Each call is made twice, and differs from the one before in one thing that a remembered result depends on."""
    source, target = grid(1)[:, :24].copy(), grid()[:, :24].copy()
    with two_sides() as (owner, peer), owner.served():
        for theirs, ours in [(source, target), (source, target.T), (source[::-1], target.T)] * 2:
            target[:] = 0
            peer.nixl.get(peer.pool.pin(ours), owner.describe(theirs))
            assert (ours == theirs).all()
        description, expanded = (
            owner.describe(source),
            numpy.ndarray(target.shape, "int32", target, strides=(0, 4)),
        )
        peer.nixl.put(peer.pool.pin(expanded), description)
        refusals = [failure(peer.nixl.get, peer.pool.pin(expanded), description)]
        peer.nixl.get(pin := peer.pool.pin(target), description)
        peer.pool.unpin(target)
        peer.pool.flush()
        refusals.append(failure(peer.nixl.get, pin, description))
        peer.nixl.get(peer.pool.pin(target), description)
        peer.nixl.load(owner.replace(source))
        refusals.append(failure(peer.nixl.get, peer.pool.pin(target), description))
        return [each and each[0] for each in refusals]


def descriptions_kept():
    side, array = Side(), numpy.zeros((1024, 200), "uint8")
    with side.runtime:
        columns = [side.describe(array[:, column]) for column in range(100)]
        assert side.describe(array[:, 99]) is columns[-1]
        assert len(side.describe(array.T)) > plans.MOST_BYTES_KEPT // 2
        return sum(map(len, side.nixl._recent.values())) / sum(map(len, columns))


def claim_access_to_our_own_memory():
    side, frozen, replace = Side(), numpy.frombuffer(bytes(64), "uint8"), msgspec.structs.replace
    with side.runtime:
        real = decode(side.describe(frozen))
        changed = replace(real, regions=[replace(real.regions[0], access=int(btl.Access.ALL))])
        outcome = failure(side.nixl.load, encode(changed))
        return outcome and outcome[1]


class Watched:
    """Stands between the proxy and NIXL, and keeps back the calls that would read freed memory."""

    def __init__(self, native):
        self.native, self.live, self.outdated, self.faults = native, set(), set(), []

    def __getattr__(self, name):
        method = getattr(self.native, name)

        def watched(first, *rest):
            if name in ("postXferReq", "getXferStatus", "releaseXferReq") and (
                first not in self.live or (name == "postXferReq" and first in self.outdated)
            ):
                self.faults.append(name)
                raise RuntimeError(name)
            result = method(first, *rest)
            if name == "createXferReq":
                self.live.add(result)
                self.outdated.discard(result)
            elif name == "releaseXferReq":
                self.live.remove(first)
            elif name == "deregisterMem":
                self.outdated |= self.live
            return result

        return watched


def disturb_a_get_at_each_call(how):
    """Does what a collection or a signal may do, as each Python function of btl or NIXL begins."""
    source = grid(1)
    with two_sides() as (owner, peer), owner.served():
        description = owner.describe(source)
        peer.agent.agent._native = watched = Watched(peer.agent.agent._native)
        peer.nixl.get(peer.pool.pin(spare := grid()), description)
        for moment in range(200):
            targets, calls = [grid()], itertools.count()

            def disturb(frame, event, _, targets=targets, calls=calls, moment=moment):
                code = frame.f_code
                is_ours = any(part in code.co_filename for part in ("_transports/", "nixl_cu12/"))
                # Python loses what a destructor raises, and NIXL loses a handle that it has yet to wrap.
                if how == "interrupt" and code.co_qualname.startswith("nixl_xfer_handle.__"):
                    return
                if event == "call" and is_ours and next(calls) == moment:
                    if how == "interrupt":
                        raise KeyboardInterrupt
                    targets.clear()

            pin = peer.pool.pin(targets[0])
            with contextlib.suppress(KeyboardInterrupt, ValueError, btl.TransportError, mpool.MpoolError):
                sys.setprofile(disturb)
                try:
                    peer.nixl.get(pin, description)
                finally:
                    sys.setprofile(None)
            targets.clear()
            spare[:] = 0
            peer.nixl.get(peer.pool.pin(spare), description)
            assert (spare == source).all()
    return watched.faults, len(watched.live)


def replace_by_other_extents():
    """One region gives way to two that are nested in it, and those to one again."""
    array, target = grid(1), numpy.zeros(10, "int32")
    with two_sides() as (owner, peer), owner.served():
        for rows in ([(0, 24)], [(2, 1), (5, 3)], [(1, 20)]):
            for row, count in rows:
                with owner.pool.register_range(array[row].ctypes.data, count * 160) as held:
                    descriptors, name = peer.nixl.load(owner.nixl.describe(held))
                    assert descriptors[0] == (held.address, held.nbytes, 0)
                    with peer.pool.register(target := numpy.zeros((count, 40), "int32")):
                        finish(peer, start_own(peer, "plain", target, descriptors, name))
                assert (target == array[row : row + count]).all()
        return peer.nixl.loads, peer.nixl.reloads


def start_own(side, how, target, remote, name):
    agent = side.agent
    local = agent.get_xfer_descs([(target.ctypes.data, target.nbytes, 0)], "DRAM")
    if how == "prepared":
        lists = agent.prep_xfer_dlist("", local), agent.prep_xfer_dlist(name.encode(), remote)
        handle = agent.make_prepped_xfer("READ", lists[0], [0], lists[1], [0])
    else:
        handle = agent.initialize_xfer("READ", local, remote, name)
    agent.transfer(handle)
    return handle


def finish(side, handle):
    while (state := side.agent.check_xfer_state(handle)) == "PROC":
        time.sleep(0.0002)
    handle.release()
    assert state == "DONE"


def reload_under_a_transfer(how):
    source, other, target = grid(1), grid(2), grid()
    bystander = Side()
    with two_sides() as (owner, peer), bystander.runtime:
        peer.nixl.load(owner.describe(other))
        peer.nixl.load(bystander.describe(other))
        if how == "ours":
            end = peer.nixl.start_get(peer.pool.pin(target), owner.describe(source)).wait
        else:
            peer.pool.pin(target)
            handle = start_own(peer, how, target, *peer.nixl.load(owner.describe(source)))
            end = lambda: finish(peer, handle)  # noqa: E731
        old, replaced = owner.describe(other), owner.replace(other)
        refused = failure(peer.nixl.load, replaced, timeout=0.05)
        assert failure(peer.nixl.load, old, timeout=0.05)[1] == errno.ESTALE
        peer.nixl.load(bystander.replace(other), timeout=0.05)
        with owner.served():
            peer.nixl.load(replaced)
        end()
        return refused and refused[1], peer.nixl.reloads, bool((target == source).all())


def reload_under_the_other_sides_transfer():
    source, other, target = grid(1), grid(2), grid()
    with two_sides() as (owner, peer):
        with owner.served():
            peer.nixl.get(peer.pool.pin(target), owner.describe(other))
        with peer.served():
            owner.nixl.get(owner.pool.pin(other), peer.describe(target))
        transfer = peer.nixl.start_get(peer.pool.pin(target), owner.describe(source))
        spare = grid()
        owner.nixl.load(peer.describe(spare))
        owner.nixl.load(peer.replace(spare))
        with owner.served():
            transfer.wait()
        return owner.nixl.reloads, bool((target == source).all())


def restart_the_owner():
    target, peer = grid(), Side()
    with peer.runtime:
        sources = [grid(1), grid(2)]
        for source in sources:
            owner = Side("restarted")
            with owner.runtime, owner.served():
                peer.nixl.get(peer.pool.pin(target), owner.describe(source))
            assert (target == source).all()
        return peer.nixl.reloads


def moves_within_one_agent():
    side, source, target = Side(), grid(1), grid()
    with side.runtime:
        side.nixl.get(side.pool.pin(target), side.describe(source))
    return bool((source == target).all())


def drop_the_source_in_flight():
    source, target = numpy.full(1 << 20, 7), numpy.zeros(1 << 20, "int64")
    with two_sides() as (owner, peer), owner.served(after=0.1):
        transfer = peer.nixl.start_put(peer.pool.pin(source), owner.describe(target))
        del source
        was_used = transfer.uses_buffer
        numpy.full(1 << 20, 9)
        transfer.wait()
        return was_used, peer.pool.stats().regions, bool((target == 7).all())


def time_out():
    source, target = grid(1), grid()
    with two_sides() as (owner, peer):
        registration = peer.pool.register(target)
        transfer = peer.nixl.start_get(registration, owner.describe(source), timeout=0.05)
        status = failure(transfer.wait)[1]
        registration.release(after=transfer)
        before = transfer.done, transfer.uses_buffer, peer.pool.stats().held_bytes
        with owner.served():
            while transfer.uses_buffer:
                time.sleep(0.001)
        peer.pool.progress()
        return status, before, peer.pool.stats().held_bytes


def drop_after_a_timeout(make):
    """Gives whether the late bytes spared the objects that were made next, and how many regions are left."""
    source = numpy.full(2048, 7, "uint8")
    with two_sides() as (owner, peer):
        target = make(peer.pool, source.nbytes)
        transfer = peer.nixl.start_get(peer.pool.pin(target), owner.describe(source), timeout=0.05)
        assert failure(transfer.wait)[1] == errno.ETIMEDOUT
        del target
        later = [make(peer.pool, source.nbytes) for _ in range(8)]
        for each in later:
            each[:] = 0
        with owner.served():
            while transfer.uses_buffer:
                time.sleep(0.001)
        is_spared = not any(each.any() for each in later)
        del later, each
        peer.pool.flush()
        return is_spared, peer.pool.stats().regions


def new_array(pool, nbytes):
    return numpy.empty(nbytes, "uint8")


def new_mapped_array(pool, nbytes):
    return numpy.frombuffer(mmap.mmap(-1, nbytes), "uint8")


def new_pooled_array(pool, nbytes):
    return pool.empty(nbytes, "uint8")


def new_pooled_tensor(pool, nbytes):
    import torch

    return pool.empty(nbytes, torch.uint8)


def new_shared_tensor(pool, nbytes):
    import torch

    return torch.empty(nbytes, dtype=torch.uint8).share_memory_()


def await_a_get():
    """The peer is served by another task, so the transfer ends only if awaiting lets that run."""
    source, target = grid(1), grid()

    async def serve(side):
        while True:
            await asyncio.sleep(0)
            side.serve()

    async def main(owner, peer):
        task = asyncio.create_task(serve(owner))
        await peer.nixl.start_get(peer.pool.pin(target), owner.describe(source), timeout=10)
        task.cancel()

    with two_sides() as sides:
        asyncio.run(main(*sides))
    return bool((source == target).all())


def overlapping_calls():
    """How often two threads were inside NIXL at once, while one makes its own calls and the other drops arrays."""
    side, inside, overlaps = Side(), [], []
    native = side.agent.agent._native

    class Slow:
        def __getattr__(self, name):
            def call(*arguments):
                inside.append(name)
                time.sleep(0.0002)
                overlaps.extend(inside[1:])
                try:
                    return getattr(native, name)(*arguments)
                finally:
                    inside.pop()

            return call

    side.agent.agent._native = Slow()
    with side.runtime, side.served():
        for _ in range(100):
            side.pool.pin(array := grid())
            del array
    return len(overlaps)


def drop_while_another_thread_has_the_lock():
    """That thread waits for this one, so a deregister that waited for the lock would never end."""
    side, has_lock, is_dropped = Side(), threading.Event(), threading.Event()

    def hold():
        with side.nixl.lock:
            has_lock.set()
            is_dropped.wait()

    with side.runtime:
        side.pool.pin(array := grid())
        (thread := threading.Thread(target=hold)).start()
        has_lock.wait()
        del array
        is_dropped.set()
        thread.join()
        side.pool.progress()
        return side.pool.stats().regions


def misuse(call):
    array, frozen = grid(), numpy.frombuffer(bytes(grid().nbytes), "int32")
    with two_sides() as (owner, peer):
        return failure(call, owner, peer, array, frozen)


def damaged_descriptions():
    """Gives the kinds of error for bytes that were damaged by chance, and for ones that were made to mislead."""
    rng, source, other, target = random.Random(0), grid(1), grid(2), grid()
    with two_sides() as (owner, peer), owner.served():
        good = owner.describe(source)
        flipped = [
            good[:at] + bytes([good[at] ^ 1 << rng.randrange(8)]) + good[at + 1 :] for at in range(len(good))
        ]
        bad = [*flipped, *(good[:size] for size in range(len(good))), good + b"\0", pickle.dumps(good)]
        real, replace = decode(good), msgspec.structs.replace
        (region,), (run,) = real.regions, real.runs
        kind_at = region.metadata.index(b"nixlSDList|t") + 20
        forged_regions = [
            replace(region, metadata=decode(owner.describe(other)).regions[0].metadata),
            replace(region, metadata=region.metadata[:kind_at] + b"\x77" + region.metadata[kind_at + 1 :]),
            replace(region, nbytes=region.nbytes + 1),
            replace(region, access=99),
            *(replace(region, metadata=region.metadata[:size]) for size in range(len(region.metadata))),
        ]
        forged = [
            *(replace(real, regions=[each]) for each in forged_regions),
            *(replace(real, connection=real.connection[:size]) for size in range(len(real.connection))),
            replace(real, connection=owner.agent.get_agent_metadata()),
            replace(real, agent="another"),
            replace(real, gpu=0),
            replace(real, regions=[region, region]),
            replace(real, runs=[]),
            replace(real, runs=[(run[0] + 1, *run[1:])]),
            replace(real, runs=[(run[0] - 1, *run[1:])]),
            replace(real, runs=[(run[0], -1, 0)]),
            replace(real, runs=[(*run[:2], 1)]),
        ]
        kinds = {(failure(peer.nixl.load, each) or ["none"])[0] for each in [*bad, *map(encode, forged)]}
        loads = peer.nixl.loads
        peer.nixl.get(peer.pool.pin(target), good)
        return kinds, loads, bool((target == source).all())


def device_memory():
    """With no GPU, UCX refuses the memory. So this gives what NIXL was asked, and what came of it."""
    side, array, asked = Side(), grid(), []
    register = side.agent.register_memory
    side.agent.register_memory = lambda key: asked.append((key.getType().name, key[0][1:3])) or register(key)
    with side.runtime:
        outcome = failure(lambda: side.pool.register_range(array.ctypes.data, 64, memory="cuda:1").release())
    return asked[0], outcome
