"""This process's threads, by Linux's count, which has those of native libraries too."""

import os

from leakcheck._spi import read


def threads() -> dict[str, str]:
    """Returns the name of each thread by its id, leaving out Linux's own io_uring workers."""
    names = {
        task: os.fsdecode(read(f"self/task/{task}/comm")).strip() for task in os.listdir("/proc/self/task")
    }
    return {task: name for task, name in names.items() if name and not name.startswith("iou-")}
