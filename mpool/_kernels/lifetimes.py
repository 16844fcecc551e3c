"""Two ends that Python cannot be trusted to see in time: a fork, and the death of a mapping's last reference."""

from mpool._kernels import externals as c
from mpool._kernels.intrinsics import address_of, at, builtin, entry_point, world
from mpool._native.layout import MONITOR_STOPPED, Cache, Heap, Object


@entry_point
def after_fork_in_child() -> None:
    """For every fork, C's too. It comes before the finalizers of the other threads' objects."""
    tables = world()
    if tables.stop_fd > 0:  # While a child holds the userfaultfd, closing it in the parent ends no watch.
        c.close(tables.userfaultfd)
        c.close(tables.stop_fd)
        tables.stop_fd = 0
    tables.monitor_state = MONITOR_STOPPED
    cache = at(Cache, tables.first_cache)
    while address_of(cache) != 0:
        cache.open = 0
        cache.fast = 0
        cache.first_ticket_kinds = 0
        cache = at(Cache, cache.next_cache)
    heap = at(Heap, tables.first_heap)
    while address_of(heap) != 0:
        heap.open = 0
        heap.fast = 0
        heap = at(Heap, heap.next_heap)
    tables.first_cache = 0
    tables.first_heap = 0
    tables.book = 0


@entry_point
def unmap_capsule(capsule: Object) -> None:
    c.munmap(c.PyCapsule_GetPointer(capsule, 0), c.PyCapsule_GetContext(capsule))


@builtin
def own_mapping(start: int, nbytes: int, destructor: int) -> Object:
    """A capsule that unmaps when it is deallocated. In a cycle, `__del__` could run before another's that reads."""
    capsule = c.PyCapsule_New(start, 0, destructor)
    if capsule != 0:
        c.PyCapsule_SetContext(capsule, nbytes)
    return capsule
