"""Transports for `mpool conform module:object`. All but those named sound have one fault."""

import errno
import itertools
import threading

import btl


def _table(*, slots=None, frees=True, full=btl.ExhaustedError, accepts=lambda request: True, **traits):
    table, serials = {}, itertools.count()

    def register(request):
        if not accepts(request):
            raise btl.TransportError("refused", status=errno.EINVAL)
        if slots is not None and len(table) >= slots:
            raise full("the table is full")
        table[key := next(serials)] = request
        return key

    return btl.from_functions("table", register, table.pop if frees else table.get, **traits)


sound = _table(slots=100, max_regions=100)


def _by_address(*, grain=1, is_allowed=lambda: True):
    """Like CUDA's host registration. A `grain` above 1 makes regions that share a page collide."""
    ends = {}

    def register(address, nbytes):
        if any(
            start // grain * grain < address + nbytes and address // grain * grain < end
            for start, end in ends.items()
        ):
            return errno.EEXIST
        ends[address] = address + nbytes
        return 0

    def deregister(address):
        return 0 if is_allowed() and ends.pop(address, None) else errno.EINVAL

    return btl.from_status_functions("table", register, deregister, by_address=True)


sound_by_address = _by_address()
sound_simulated = btl.Simulated("sim", {"0": 1}, backend="uring", by_address=True)


def sound_without_a_port():
    return btl.Simulated("sim", {"0": 0})


def neighbours_collide():
    return _by_address(grain=4096)


def frees_on_the_main_thread_only():
    return _by_address(is_allowed=lambda: threading.current_thread() is threading.main_thread())


def never_frees_a_slot():
    return _table(slots=100, frees=False, max_regions=100)


def wrong_error_when_full():
    return _table(slots=100, full=RuntimeError)


def coarser_than_declared():
    return _table(accepts=lambda request: request.address % 4096 == 0, alignment=64)


def smaller_than_declared():
    return _table(accepts=lambda request: request.nbytes <= 1 << 20)


def refuses_declared_access():
    return _table(accepts=lambda request: request.access != btl.Access.REMOTE_READ)


def main_thread_only():
    return _table(
        accepts=lambda _: threading.current_thread() is threading.main_thread(), threading="serialized"
    )
