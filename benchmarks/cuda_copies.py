"""Copies to a GPU from pageable memory, from memory that mpool pinned, and from torch's `pin_memory()`."""

import torch
from measuring import MiB, best_of, heading, row, timed

import mpool

if __name__ == "__main__":
    heading()
    with mpool.Runtime("cuda") as runtime:
        for nbytes in (MiB, 256 * MiB):
            pageable, ours = (torch.ones(nbytes, dtype=torch.uint8) for _ in range(2))
            on_gpu = torch.empty_like(ours, device="cuda")

            def copying(source, target=on_gpu):
                return timed(
                    lambda: (target.copy_(source, non_blocking=True), torch.cuda.synchronize()), len(source)
                )

            with runtime.pool().register(ours):
                times = best_of(copying(ours), copying(pageable), copying(pageable.pin_memory()))
            for other, nanoseconds in zip(("pageable memory", "pin_memory()"), times[1:], strict=True):
                row(f"Copy of {nbytes // MiB} MiB to the GPU: {other}", 1 / times[0], 1 / nanoseconds, "GB/s")
