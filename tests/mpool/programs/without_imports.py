"""Meets errors, reports and teardown once nothing more can be imported, as in a process that has changed user."""

import os
import pty
import sys

import btl
import leakcheck
import mpool


class Unreadable:
    def find_spec(self, name, *_):
        raise ModuleNotFoundError(f"{name} was imported too late")


def refused(kind, function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except kind as error:
        return str(error)
    raise AssertionError(f"{function} raised nothing")


def fails(key):
    raise OSError("no")


_, terminal = pty.openpty()
good = btl.from_functions("good", id, id, memory=("host", "cuda"))
runtime = mpool.Runtime([good, btl.from_functions("bad", id, fails)], max_bytes="1MiB", monitor="off")
pool = runtime.pool()
sys.meta_path.insert(0, Unreadable())

reachable = pool.register(bytearray(1 << 19))
assert "without_imports.py:" in refused(mpool.LimitError, pool.register, bytearray(1 << 19))
assert "Did you mean" in refused(mpool.UnknownNameError, runtime.pool, "god:0")
assert "cannot register" in refused(TypeError, pool.register, 5)
assert "size" in refused(ValueError, mpool.Runtime, [], max_bytes="many")
block = pool.alloc(100)
view = block.view()
block.free()
assert "Invalid free" in refused(mpool.InvalidFreeError, block.free)
assert "held" in str(runtime.inventory())
for _ in range(40):  # This ends in advice.
    pool.register(bytearray(10)).release()
pool.register_range(1 << 20, 100, memory="cuda:0").release()
runtime.pool("bad:0").register(bytearray(10)).release()


def leak():
    with leakcheck.check():
        pool.register(bytearray(10))


assert "definitely lost" in refused(leakcheck.LeakError, leak)
if sys.argv[1:] == ["terminal"]:
    os.dup2(terminal, 2)
print(runtime.finalize())
