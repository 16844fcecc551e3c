"""A child leaks 10 bytes, and frees another block late, on a thread. START_METHOD says how it starts."""

import multiprocessing
import os
import threading
import time

import handmade

import leakcheck

leakcheck.snapshot()


def child():
    writer = handmade.Writer()
    writer.make(10)
    handle = writer.make(500)
    threading.Thread(target=lambda: (time.sleep(0.05), writer.free(handle))).start()


if __name__ == "__main__":
    leakcheck.track(1, 4000, "the parent's")
    process = multiprocessing.get_context(os.environ["START_METHOD"]).Process(target=child)
    process.start()
    process.join()
    leakcheck.untrack(1)
