"""Finding and loading a fabric's library.

No library is ever unloaded: they leave signal handlers, fork handlers and plug-ins behind that point into
their code.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from btl._core.errors import UnavailableError
from btl._core.fork import in_each_child
from btl._core.interrupts import RLock

_STANDARD_FOLDERS = ("/usr/local/lib", "/usr/lib64", "/usr/lib", "/lib64", "/lib")

# A C function's result type, followed by the types of its arguments.
Prototype = tuple[Any, ...]


@contextlib.contextmanager
def _environment_defaults(defaults: Mapping[str, str]) -> Iterator[None]:
    """Set the variables that are unset, only for the block, so that the program's children do not inherit them."""
    added = [name for name in defaults if name not in os.environ]
    try:
        os.environ.update({name: defaults[name] for name in added})
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


class SystemLibrary:
    """A shared library that is loaded at first use.

    package: the Debian package to suggest if it is missing.
    variable: the environment variable through which a user can give its path.
    environment: defaults that hold while it loads and while `start` runs, which is when it reads its settings.
    """

    def __init__(
        self,
        soname: str,
        *,
        package: str,
        variable: str,
        prototypes: Mapping[str, Prototype],
        environment: Mapping[str, str] | None = None,
        start: Callable[[ctypes.CDLL], object] | None = None,
    ) -> None:
        self._soname, self._package, self._variable = soname, package, variable
        self._prototypes, self._environment, self._start = prototypes, environment or {}, start
        self._loaded: ctypes.CDLL | None = None
        self._renew_lock()
        in_each_child.append(self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = RLock()

    def _is_known_to_the_loader(self) -> bool:
        # ctypes.util.find_library starts ldconfig, and then gcc and ld, without which it ignores LD_LIBRARY_PATH.
        folders = [*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *_STANDARD_FOLDERS]
        if any(folder and os.path.exists(os.path.join(folder, self._soname)) for folder in folders):
            return True
        with contextlib.suppress(OSError), open("/etc/ld.so.cache", "rb") as cache:
            if f"/{self._soname}\0".encode() in cache.read():
                return True
        return False

    def locate(self) -> str:
        """Return the name or path to give dlopen. It loads nothing, as loading can take a quarter of a second."""
        if chosen := os.environ.get(self._variable):
            if not os.path.isfile(chosen):
                raise UnavailableError(f"{self._variable} is {chosen!r}, which is not a file")
            return os.path.abspath(chosen)
        with contextlib.suppress(OSError):
            ctypes.CDLL(self._soname, os.RTLD_NOLOAD)  # The program's own copy, whose objects we may adopt.
            return self._soname
        if self._is_known_to_the_loader():
            return self._soname
        if os.path.exists(beside_python := os.path.join(sys.prefix, "lib", self._soname)):
            return beside_python
        raise UnavailableError(
            f"{self._soname} is not installed. Install it (Debian: {self._package}), or set {self._variable} "
            "to its path."
        )

    def load(self) -> ctypes.CDLL:
        with self._lock:
            if self._loaded is None:
                path = self.locate()
                with _environment_defaults(self._environment):
                    try:
                        library = ctypes.CDLL(path, use_errno=True)
                        for name, (result, *arguments) in self._prototypes.items():
                            function = getattr(library, name)
                            function.restype, function.argtypes = result, arguments
                    except (OSError, AttributeError) as error:
                        raise UnavailableError(f"cannot use {path} as {self._soname}: {error}") from None
                    if self._start:
                        self._start(library)
                self._loaded = library
            return self._loaded
