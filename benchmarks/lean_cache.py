"""The cache that a user would write in ten lines. It never sees a free, and never evicts."""

import threading


class LeanCache:
    """A dict keyed on the storage's address, a lock, and a count."""

    def __init__(self, register):
        self.entries, self.lock, self.register = {}, threading.Lock(), register

    def add(self, tensor):
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
        with self.lock:
            entry = self.entries.get(address)
            if entry is None:
                entry = self.entries[address] = [self.register(address, storage.nbytes()), 0]
            entry[1] += 1
        return entry[0]

    def remove(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        with self.lock:
            self.entries[address][1] -= 1
