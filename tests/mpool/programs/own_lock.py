"""A transport whose functions take a lock of its own. Usage: own_lock.py CASE ARGUMENT..."""

import _thread
import ctypes
import importlib
import logging
import random
import sys
import threading
import time

import numpy
import pytest

import btl
import mpool
from interrupting import interrupted
from memory import FAKE, CApi, counting, wait_until
from support import PAGE

lock, live, errors = threading.RLock(), {}, []
threading.excepthook = lambda failure: errors.append(failure.exc_value)


def register(request):
    with lock:
        assert request.address not in live, "a region outlived its memory"
        live[request.address] = ctypes.string_at(request.address, 1) if request.address != FAKE else None
        return request.address


def deregister(address):
    with lock:
        first_byte = live.pop(address)
        assert first_byte in (None, address != FAKE and ctypes.string_at(address, 1)), "its memory was reused"


def start(level, names_its_lock, **settings):
    traits = {"threading": level, "lock": lock if names_its_lock == "yes" else None}
    return mpool.Runtime(
        [btl.from_functions("mine", register, deregister, by_address=True, **traits)], **settings
    )


def run(**work):
    threads = [threading.Thread(target=target, name=name, daemon=True) for name, target in work.items()]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def drop_beside_a_sender(library, level, names_its_lock):
    module, has_lock = importlib.import_module(library), threading.Event()
    with start(level, names_its_lock) as runtime:
        pool, box = runtime.pool(), [module.ones(PAGE, dtype=module.uint8)]
        pool.register(box[0]).release()

        def send():
            with lock:
                has_lock.set()
                time.sleep(0.3)
                pool.register(module.ones(PAGE, dtype=module.uint8)).release()

        def drop():
            has_lock.wait()
            box.clear()
            box.extend(module.zeros(PAGE, dtype=module.uint8) for _ in range(20))

        run(sender=send, dropper=drop)
        pool.progress()
        assert not errors and not live, errors
    assert runtime.finalize().ok


def drop_on_a_thread_that_threading_does_not_know():
    """Such as one of torch's own, or of a C library."""
    with start("serialized", "no", finalize_timeout=0.3) as runtime:
        pool, box, was_dropped = runtime.pool(), [numpy.ones(PAGE)], threading.Event()
        pool.register(box[0]).release()
        with lock:
            _thread.start_new_thread(lambda: (box.clear(), was_dropped.set()), ())
            assert was_dropped.wait(20)
            pool.register(numpy.ones(PAGE)).release()
    assert runtime.finalize().ok and not live


def a_pin_ends_under_a_plain_lock():
    plain, ended = threading.Lock(), []

    def deregister(key):
        with plain:
            ended.append(key)

    for level in ("serialized", "concurrent"):
        transport = btl.from_functions("mine", lambda request: 1, deregister, threading=level)
        with mpool.Runtime([transport]) as runtime:
            box = [numpy.ones(PAGE)]
            runtime.pool().pin(box[0])
            with plain:
                box.clear()
            wait_until(lambda: ended)
            assert ended.pop() == 1


def a_batch_waits_for_its_own_regions_only():
    with start("concurrent", "no", finalize_timeout=600) as runtime:
        pool, box = runtime.pool(), [numpy.ones(PAGE)]
        pool.register(box[0]).release()
        with lock:
            batch = pool.register_many([FAKE], PAGE, cache="off")
            (dropper := threading.Thread(target=box.clear)).start()
            wait_until(lambda: pool._cache.table.deregistering)
            batch.release()
            assert FAKE not in live
        dropper.join()
    assert runtime.finalize().ok and not live


def a_cycle_on_a_concurrent_device():
    """Another thread takes over the deregister that a release must see done."""
    with start("concurrent", "no", finalize_timeout=0.3) as runtime:
        pool = runtime.pool()
        held, helper = pool.register_range(FAKE, PAGE, cache="off"), threading.Thread(target=pool.progress)
        helper.name = "helper"

        def take_over():
            helper.start()
            wait_until(lambda: pool._cache.table.deregistering)

        # After this the release has to ask the logger, which it does once its region is queued and not yet claimed.
        logging.getLogger("mpool").setLevel(logging.INFO)
        with lock, pytest.raises(mpool.RegistrationError, match=r"'MainThread'.*'helper'.*lock="):
            interrupted(0, held.release, ["/_state/log.py"], by=take_over)
        helper.join()
    assert runtime.finalize().ok and not live


def a_callback_does_not_wait_for_its_own_deregister():
    with mpool.Runtime([counting()], cache="off", finalize_timeout=600) as runtime:
        pool, api = runtime.pool(), CApi(runtime.pool())
        tickets = [api.acquire(2 * FAKE, PAGE)]
        pool.on_deregister(lambda _: tickets and (api.release(tickets.pop()), pool.progress()))
        pool.register_range(FAKE, PAGE).release()
        assert not tickets and not pool.stats().regions
    assert runtime.finalize().ok


def a_flush_does_not_wait_for_later_regions():
    """Each deregister returns only once the next has begun, so there is always one."""
    begun, is_over = [], threading.Event()

    def deregister(_):
        begun.append(mine := object())
        wait_until(lambda: begun[-1] is not mine or is_over.is_set())

    def churn(address):
        while not is_over.is_set():
            pool.register_range(address, PAGE).release()

    transport = btl.from_functions("mine", lambda _: 1, deregister, threading="concurrent")
    with mpool.Runtime([transport], cache="held", finalize_timeout=600) as runtime:
        pool = runtime.pool()
        run(
            a=lambda: churn(FAKE),
            b=lambda: churn(2 * FAKE),
            c=lambda: (wait_until(lambda: begun), pool.flush(), is_over.set()),
        )
    assert not errors and runtime.finalize().ok


def a_cycle():
    with start("serialized", "no", finalize_timeout=0.3) as runtime:
        pool, has_lock = runtime.pool(), threading.Event()
        held = pool.register_range(FAKE, PAGE)

        def send():
            with lock:
                has_lock.set()
                time.sleep(0.2)
                pool.register(bytearray(PAGE)).release()

        run(sender=send, releaser=lambda: (has_lock.wait(), held.release()))
    (error,) = errors
    assert isinstance(error, mpool.RegistrationError) and runtime.finalize().ok and not live
    print(error)


def the_lock_is_held_around_every_call():
    owned = []
    transport = btl.from_functions(
        "mine", *[lambda _: owned.append(lock._is_owned())] * 2, lock=lock, threading="serialized"
    )
    with (
        lock,
        mpool.Runtime([transport], max_regions=1, cache="manual") as runtime,
    ):  # Teardown too, under the lock.
        runtime.pool().register_range(FAKE, PAGE).release()
        lock.release()
        runtime.pool().register_range(2 * FAKE, PAGE).release()
        assert not lock._is_owned()
        lock.acquire()
    assert owned == [True] * 4 and runtime.finalize().ok


def concurrent_calls_run_side_by_side():
    """Each call returns only once the other thread is in the same call, which a lock of ours would prevent."""
    both = threading.Barrier(2, timeout=20)
    transport = btl.from_functions(
        "mine", *[lambda _: both.wait()] * 2, by_address=True, threading="concurrent"
    )
    with mpool.Runtime([transport]) as runtime:
        run(**{name: lambda: runtime.pool().register(bytearray(PAGE)).release() for name in "ab"})
    assert not errors and runtime.finalize().ok


def three_threads(level, names_its_lock, rounds):
    import torch

    sys.setswitchinterval(1e-4)
    shared = [None] * 8

    def work():
        chance = random.Random(threading.current_thread().name)
        for _ in range(int(rounds) // 3 + 1):
            with lock:
                tensor = torch.full((chance.randrange(1, 40_000),), chance.randrange(256), dtype=torch.uint8)
                with pool.register(tensor) as registration:
                    assert registration.key == tensor.data_ptr()
                place = chance.randrange(len(shared))
                tensor, shared[place] = shared[place], tensor
                if chance.random() < 0.7:
                    tensor = None
            tensor = None  # The others are dropped without the lock.

    with start(level, names_its_lock) as runtime:
        pool = runtime.pool()
        run(a=work, b=work, c=work)
        shared.clear()
        assert not errors and not live, errors
    assert runtime.finalize().ok


globals()[sys.argv[1]](*sys.argv[2:])
