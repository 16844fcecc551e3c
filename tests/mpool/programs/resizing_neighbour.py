"""One thread resizes mappings that mpool is never given, while another registers their neighbours.

It prints how many resizes failed. Usage: resizing_neighbour.py MONITOR python|native ROUNDS
"""

import random
import sys
import threading

from replacing import count_of, helper

import mpool
from memory import address_of, counting, private_map
from support import PAGE

monitor, language, rounds = sys.argv[1:]
sys.setswitchinterval(1e-5)
failures, is_over = [], threading.Event()


def resize():
    chance, mappings = random.Random(0), []
    while not is_over.is_set():
        mappings += [private_map(chance.randint(1, 256))] if len(mappings) < 8 else []
        mapping = chance.choice(mappings)
        try:
            mapping.resize(chance.randint(1, 256) * PAGE)
        except OSError as error:
            failures.append(error)
        if chance.random() < 0.3:
            mappings.remove(mapping)


with mpool.Runtime([counting()], monitor=monitor) as runtime:
    pool, chance = runtime.pool(), random.Random(1)
    threading.Thread(target=resize if language == "python" else lambda: helper.start_mapping(1)).start()
    try:
        for turn in range(int(rounds)):
            mapping = private_map(chance.randint(1, 256))
            for _ in range(2):
                pool.register_range(address_of(mapping), PAGE).release()
            if turn % 3 == 0:
                pool.flush()  # This ends watches.
    finally:
        is_over.set()
    assert pool.stats().hits > int(rounds) // 10, pool.stats()
print(len(failures) + count_of("failures"))
