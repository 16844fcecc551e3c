"""The libraries that patch libc to report unmaps: finding them, subscribing to them, and making UCX patch.

A process can have several, such as NIXL's own libucm beside the system's, and Open MPI. The last to patch usually
wins. We subscribe to them all, and leave it to a probe to say whether any of them reports.
"""

import contextlib
import ctypes
import importlib.util
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from btl import UnavailableError, _spi
from mpool._base.libc import libc
from mpool._native.layout import UCM_EVENT_MADVISE, UCM_EVENT_VM_MAPPED, UCM_EVENT_VM_UNMAPPED
from mpool._native.loader import symbol_address

_EVENTS = UCM_EVENT_MADVISE | UCM_EVENT_VM_MAPPED | UCM_EVENT_VM_UNMAPPED
_UCM_EVENT_FLAG_NO_INSTALL = 1 << 24
_BEFORE_THE_CALL = -1
_PATCH_BYTES = 16
_PATIENCE_SECONDS = 5

# The paths of the libraries that have our handler. A forked child inherits both.
_subscribed: set[str] = set()


class _UcmOptions(ctypes.Structure):
    """The start of `ucm_global_config_t`."""

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in ("log_level", "events", "mmap_hook_mode", "malloc_hooks", "malloc_reloc")
    )


class _MappedFile(NamedTuple):
    start: int
    end: int
    offset: int
    path: str


def _mapped_code() -> Iterator[_MappedFile]:
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            bounds, permissions, offset, _, _, *path = line.rstrip(b"\n").split(maxsplit=5)
            if path and b"x" in permissions:
                start, end = bounds.split(b"-")
                yield _MappedFile(int(start, 16), int(end, 16), int(offset, 16), os.fsdecode(path[0]))


def _loaded(*prefixes: str) -> dict[str, ctypes.CDLL]:
    """ctypes never closes a handle, so the program's own dlclose can no longer unload these."""
    libraries = {}
    for path in {each.path for each in _mapped_code()}:
        if os.path.basename(path).startswith(prefixes):
            with contextlib.suppress(OSError):
                libraries[path] = ctypes.CDLL(path, os.RTLD_NOLOAD)
    return libraries


def _loaded_ucms() -> dict[str, ctypes.CDLL]:
    return _loaded("libucm.so", "libucm-")  # A wheel's own copy has a hash in its name.


def munmap_code() -> ctypes.Array[ctypes.c_char]:
    """A live view of the bytes that a patch replaces. The plain name may lead to a preloaded wrapper instead."""
    function = getattr(libc, "__munmap", None) or libc.munmap
    return (ctypes.c_char * _PATCH_BYTES).from_address(ctypes.cast(function, ctypes.c_void_p).value or 0)


def is_libc_patched() -> bool:
    """Whether munmap differs from what libc's file has."""
    code = munmap_code()
    address = ctypes.addressof(code)
    for start, end, offset, path in _mapped_code():
        if start <= address < end:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                return os.pread(file.fileno(), len(code), offset + address - start) != code.raw
    return False


def _ucx() -> "_spi.SystemLibrary":
    """The whole of one UCX. With only its libucm loaded, a later libucp of another version would bind to that."""
    name = "libucp.so.0"
    wheel = importlib.util.find_spec("libucx")
    if wheel and wheel.origin and os.path.exists(path := f"{os.path.dirname(wheel.origin)}/lib/{name}"):
        name = path
    return _spi.SystemLibrary(
        name,
        package="libucx0",
        variable="BTL_UCX_LIBRARY",
        prototypes={},
        environment={"UCX_ERROR_SIGNALS": "", "UCX_DEBUG_SIGNO": "0"},  # The signals stay the program's.
    )


def why_ucx_cannot_patch() -> str | None:
    """It loads nothing."""
    if (setting := os.environ.get("UCX_MEM_EVENTS", "yes")).lower() in ("n", "no", "off", "0"):
        return f"UCX_MEM_EVENTS={setting} turns them off. Unset it"
    try:
        if not _loaded_ucms():
            _ucx().locate()
    except UnavailableError as error:
        return f"{error} Or install mpool-leakcheck[hooks], which brings UCX's own wheel"
    return None


def patch_with_ucx() -> None:
    """Raises UnavailableError if UCX does not load. Only a probe can tell whether the patches work."""
    if not _loaded_ucms():
        _ucx().load()
    for path, library in _loaded_ucms().items():
        options = _UcmOptions.in_dll(library, "ucm_global_opts")
        before = options.events, options.malloc_hooks, options.malloc_reloc
        try:
            # The `ucx` transport loads UCX with events off, and so they stay for UCX's own cache. And where UCX is
            # not content with its patches it would replace malloc, which is too much to do to a program.
            options.events, options.malloc_hooks, options.malloc_reloc = 1, 0, 0
            _subscribed.discard(
                path
            )  # It may have our handler without having patched. Two of them do no harm.
            _subscribe_to_ucm(path, library, _EVENTS)
            _subscribe_to_ucm(path, library)  # In case UCX was not content.
        finally:
            options.events, options.malloc_hooks, options.malloc_reloc = before
        if is_libc_patched():
            return


def _subscribe_to_ucm(
    path: str, library: ctypes.CDLL, events: int = _EVENTS | _UCM_EVENT_FLAG_NO_INSTALL
) -> None:
    """It waits until no thread is in a hooked call. In a forked child, one that is gone may be in it for ever."""

    def subscribe() -> None:
        handler = ctypes.c_void_p(symbol_address("on_ucm_event"))
        if library.ucm_set_event_handler(events, _BEFORE_THE_CALL, handler, None) != 0:
            _subscribed.discard(path)

    if path not in _subscribed:
        _subscribed.add(path)
        thread = threading.Thread(target=subscribe, name="mpool-hooks", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # At a limit, or at exit.
            _subscribed.discard(path)
        else:
            thread.join(_PATIENCE_SECONDS)


def subscribe_to_ucx() -> None:
    """It patches nothing."""
    for path, library in _loaded_ucms().items():
        _subscribe_to_ucm(path, library)


def patching_open_mpi() -> tuple[str, ctypes.CDLL, ctypes.c_int] | None:
    """The Open MPI that has patched libc, if any, and a count that is zero once it has stopped reporting."""
    for path, library in _loaded("libopen-pal").items():
        with contextlib.suppress(AttributeError, ValueError):  # A version without these symbols.
            initialized = ctypes.c_int.in_dll(library, "opal_initialized")
            if initialized.value and library.opal_mem_hooks_support_level():
                return path, library, initialized
    return None


def subscribe_to_open_mpi(path: str, library: ctypes.CDLL) -> None:
    handler = ctypes.c_void_p(symbol_address("on_open_mpi_release"))
    if path not in _subscribed and library.opal_mem_hooks_register_release(handler, None) == 0:
        _subscribed.add(path)
