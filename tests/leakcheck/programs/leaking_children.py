"""Starts a child in each way that multiprocessing has. Each child leaks, and the parent does not."""

import multiprocessing

import mpool


def child(nbytes):
    mpool.Runtime().alloc(nbytes)


if __name__ == "__main__":
    with mpool.Runtime() as rt, rt.alloc(4000):
        for method, nbytes in ("fork", 1), ("spawn", 20), ("forkserver", 300):
            process = multiprocessing.get_context(method).Process(target=child, args=(nbytes,))
            process.start()
            process.join()
