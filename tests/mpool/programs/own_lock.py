"""A transport whose functions take a lock of its own. Usage: own_lock.py CASE ARGUMENT..."""

import ctypes
import importlib
import random
import sys
import threading
import time

import btl
import mpool
from memory import FAKE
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
