"""The cache that tensor libraries write. It sends old bytes after a storage is resized to zero and back."""

import weakref


class DictCache:
    """A dict keyed on a tensor's address and size. A weak reference to the storage removes each entry."""

    def __init__(self, register, deregister):
        self.entries, self.register, self.deregister = {}, register, deregister

    def key_of(self, tensor):
        place = tensor.data_ptr(), tensor.nbytes
        entry = self.entries.get(place)
        if entry is None:
            reference = weakref.ref(tensor.untyped_storage(), lambda _: self.remove(place))
            entry = self.entries[place] = self.register(*place), reference
        return entry[0]

    def remove(self, place):
        self.deregister(self.entries.pop(place)[0])
