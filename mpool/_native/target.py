"""What the build and the loader must agree on: the kernels' library, and what it is made from."""

import os
import re
import sys
from collections.abc import Iterator
from enum import EnumType

from leakcheck._spi import BuiltLibrary, c_struct, source_files, source_text

BUILTIN_PREFIX = "builtin_"
# The one symbol that the kernels export. It is a table of rows of a name and an address, which ends with a null name.
SYMBOL_TABLE = "mpool_symbols"

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_KERNELS = os.path.join(os.path.dirname(_FOLDER), "_kernels")
_IMPORT_FROM_OUTSIDE = r"\nfrom ((?:btl|leakcheck)[\w.]*) import (\([^)]*\)|.*)"


def is_checked_build() -> bool:
    """MPOOL_DEBUG=1 asks for kernels that assert their invariants, and abort where one is broken."""
    return os.environ.get("MPOOL_DEBUG", "").strip().lower() not in ("", "0", "false", "no", "off")


def _as_compiled(value: object) -> str:
    """What the kernels take from a constant, an enumeration or a struct."""
    if isinstance(value, EnumType):
        return repr(value.__members__)
    if fields := getattr(value, "_fields_", None):
        return repr([(name, _as_compiled(kind)) for name, kind in fields])
    return getattr(value, "__name__", None) or repr(value)


def _inputs() -> Iterator[str]:
    """The kernels' source, and the value of each name that it imports from btl or leakcheck."""
    yield source_text(str(sys.modules[c_struct.__module__].__file__))
    for path in (*source_files(_KERNELS, ".py", ".S"), os.path.join(_FOLDER, "layout.py"), __file__):
        yield (text := source_text(path))
        for module, names in re.findall(_IMPORT_FROM_OUTSIDE, text):
            for name in re.findall(r"\w+", names):
                yield _as_compiled(getattr(sys.modules.get(module), name, None))


def kernels_library(page_bytes: int, *, is_checked: bool) -> BuiltLibrary:
    """The page size is a constant in the code. The version of Python is not, so interpreters share a checkout's."""
    name = f"mpool-kernels-{os.uname().machine}-{page_bytes >> 10}k{'-checked' * is_checked}.so"
    return BuiltLibrary(os.path.join(_FOLDER, "lib", name), _KERNELS, _inputs)
