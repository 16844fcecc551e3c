"""The mechanism, in Numba. Only the build imports these modules, and a wheel does not have them.

One mutex, `ProcessTables.lock`, guards the region table, every cache's tree and lists, and the ledger's records. It is
the innermost lock of all. Whoever holds it never allocates, unmaps or runs Python code: an unmapping thread
sleeps until the monitor has read its event, and the monitor needs this lock to read.

`Region.state` alone is also changed without the lock, by the C hit path, so every change to it is atomic.
Heaps and the memo of call sites are guarded by the GIL.

docs/architecture.md says how to write and debug a kernel.
"""
