"""Two ends that Python cannot be trusted to see in time: a fork, and the death of a mapping's last reference."""

from mpool._kernels.cache.userfaultfd import is_our_descriptor
from mpool._kernels.compiler.decorators import builtin, entry_point
from mpool._kernels.compiler.intrinsics import address_of, at, bindings, tables
from mpool._kernels.core import externals as c
from mpool._native.layout import MONITOR_RUNNING, MONITOR_STOPPED, Cache, Heap, Object


@entry_point
def after_fork_in_child() -> None:
    """For every fork, C's too. It comes before the finalizers of the other threads' objects."""
    process = tables()
    # The threads that had the lock, or were in a call, are not in this process.
    c.memset(process.address_of_lock, 0, process.address_of_first_cache - process.address_of_lock)
    c.pthread_setspecific(bindings().thread_key, 0)
    # While a child holds the userfaultfd, closing it in the parent ends no watch.
    if process.monitor_state == MONITOR_RUNNING and is_our_descriptor():
        c.close(process.userfaultfd)
    process.monitor_state = MONITOR_STOPPED
    process.hooks_state = MONITOR_STOPPED
    cache = at(Cache, process.first_cache)
    while address_of(cache) != 0:
        cache.open = 0
        cache.fast_path = 0
        cache.is_native = 0
        cache.lockfree_kinds = 0
        cache = at(Cache, cache.next_cache)
    heap = at(Heap, process.first_heap)
    while address_of(heap) != 0:
        heap.open = 0
        heap.fast_path = 0
        heap = at(Heap, heap.next_heap)
    process.first_cache = 0
    process.first_heap = 0
    process.records = 0
    process.calls_until_poll = 0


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
