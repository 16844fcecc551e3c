"""A forked child frees and makes things in its copy of the parent's ledger."""

import os
import sys

import handmade

import leakcheck

writer = handmade.Writer()
leaked, freed = writer.make(1), writer.make(20)
leakcheck.track(1, 300, "both free it")
if os.fork() == 0:
    writer.free(leaked)
    writer.make(4000)
    leakcheck.untrack(1)
    leakcheck.track(2, 50000, "the child's")
    sys.exit()
assert os.wait()[1] == 0
writer.free(freed)
leakcheck.untrack(1)
