"""Finding what can vouch for a new region's memory, where the kernel `choose_kind` leaves that open."""

from btl import Access
from mpool._base.request import Options
from mpool._cache.cache import Cache
from mpool._cache.index import MODE_NUMBERS
from mpool._cache.reaper import reaper
from mpool._freshness.files import Stamp, files
from mpool._freshness.hooks import files_under, hooks_monitor
from mpool._freshness.mappings import Area
from mpool._freshness.monitors import WITH_HOOKS, WITH_USERFAULTFD
from mpool._freshness.owners import RAW
from mpool._freshness.userfaultfd import userfaultfd_monitor
from mpool._native import layout
from mpool._native.handles import Owner
from mpool._native.loader import native
from mpool._state.log import WARNING

_MISSES_BEFORE_ADVICE = 32


def kind_for(
    cache: Cache, start: int, end: int, options: Options, owner: Owner, has_buffer_ids: bool
) -> tuple[int, Stamp | None]:
    """The kind of a new region over this aligned range, and the stamp of its file if it goes by that.

    A monitor is watching it, if the kind says so.
    """
    kind = native.choose_kind(cache.address, MODE_NUMBERS[options.cache], start, end, owner)
    if kind != layout.AS_MONITORED:
        return kind, None
    if has_buffer_ids:
        return layout.IDENTIFIED, None
    if not cache.keeps_idle_for_owners:
        return layout.SHARED, None
    kind = _choose_monitor(cache, owner) if start < layout.HOST_LIMIT else layout.SHARED
    has_hooks = kind != layout.SHARED and cache.table.is_hooked and native.check_hooks()
    if areas := files_under(start, end) if has_hooks else None:
        if stamp := _stamp_of(cache, areas, start, end, options):
            return layout.IDENTIFIED, stamp
    elif kind == layout.HOOKED and areas is not None:
        return layout.HOOKED, None
    elif kind == layout.WATCHED:
        is_watched = userfaultfd_monitor().watch(cache.context, start, end)
        if is_watched is not False:  # None says that the monitor is too busy to tell.
            return layout.WATCHED if is_watched else layout.SHARED, None
    _count_unwatched(cache, start, owner)
    return layout.SHARED, None


def _stamp_of(cache: Cache, areas: list[Area], start: int, end: int, options: Options) -> Stamp | None:
    """A region can go by the change time of one file only."""
    if len({area.file for area in areas}) != 1:
        return None
    pins = options.permanent or (cache.is_charged and cache.keeps_idle)
    will_write = pins and options.access & ~Access.REMOTE_READ
    return files().stamp(areas[0], (start, end - start) if will_write else None)


def prepare_for_c(cache: Cache) -> None:
    """Hooks need no watch, so with them alone even a C caller's first miss can be ordinary."""
    if (
        cache.defaults.cache == "auto"
        and cache.context.settings.monitor == "hooks"
        and cache.keeps_idle_for_owners
    ):
        _choose_monitor(cache, RAW)
    native.choose_route(cache.address)


def watch_chunks(cache: Cache) -> None:
    """Only hooks see a chunk lose pages."""
    settings = cache.context.settings
    if settings.monitor in WITH_HOOKS and settings.cache != "owner":
        hooks_monitor().start()


def _choose_monitor(cache: Cache, owner: Owner) -> int:
    """Starts what this request needs. Returns the kind of the regions that rely on that, or else SHARED."""
    context, table = cache.context, cache.table
    choice, kind = context.settings.monitor, layout.SHARED
    if choice in WITH_HOOKS and hooks_monitor().start():
        table.is_hooked, kind = True, layout.HOOKED
    elif not cache.keeps_idle:  # Only hooks can keep its locks out of the way of madvise and mremap.
        return layout.SHARED
    # A bare address may come from code that makes its own system calls, which only userfaultfd sees.
    if owner is RAW or kind != layout.HOOKED:
        if choice in WITH_USERFAULTFD and userfaultfd_monitor().enlist(context, table):
            kind = layout.WATCHED
        table.monitor_kind = layout.AS_MONITORED if kind == layout.SHARED else kind
    if kind == layout.WATCHED or (kind == layout.HOOKED and cache.gate.allows_any_thread):
        reaper().enlist(cache)
    return kind


def _why_unwatched(cache: Cache, start: int) -> tuple[str, list[str]]:
    """The reason, and the remedies that need no owner."""
    manual = ['cache="manual" with pool.invalidate']
    if start >= layout.HOST_LIMIT:
        return "no CUDA driver vouches for this device memory", manual
    if cache.table.is_hooked and native.check_hooks():
        reason = "its file cannot be opened or keeps changing, or too many files are open"
        return reason + ", or max_watched_mappings is used up" * (
            cache.table.monitor_kind == layout.WATCHED
        ), manual
    if not cache.keeps_idle:
        return "its locks need hooks, which do not run here (see `mpool info`, and the setting `monitor`)", []
    if cache.table.monitor_kind == layout.WATCHED:
        return "it is shared or file-backed, or max_watched_mappings is used up", manual
    return "no monitor runs here (`mpool info` says why)", manual


def _count_unwatched(cache: Cache, start: int, owner: Owner) -> None:
    cache.unwatched_misses += 1
    if cache.unwatched_misses >= _MISSES_BEFORE_ADVICE and not cache.context.has_advised:
        cache.context.has_advised = True
        reason, remedies = _why_unwatched(cache, start)
        by_owner = 'cache="owner" to keep a region for as long as its array or tensor lives'
        if owner is RAW:
            by_owner += " (a request by address must then name it with owner=, which C cannot do)"
        cache.log.note(
            WARNING,
            f"mpool: {cache.name} has registered memory {cache.unwatched_misses} times that it could not keep in its "
            f"cache: {reason}. Use {', or '.join([by_owner, *remedies])}.",
        )
