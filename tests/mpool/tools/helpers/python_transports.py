"""Transports for `mpool conform module:object`. All but `sound` have one fault."""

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
