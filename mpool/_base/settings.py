"""Every setting's name, type, default and help, and reading them from arguments and the environment."""

import operator
import os
import warnings
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from btl._spi import did_you_mean
from leakcheck._spi import parse_size

CacheMode = Literal["auto", "owner", "held", "manual", "off"]
CACHE_MODES: tuple[str, ...] = get_args(CacheMode)
AUTOMATIC = "auto"
_OTHER_VARIABLES = ("MPOOL_DEBUG", "MPOOL_RECORD")
# Where launchers say how many ranks run on this machine: torchrun, Open MPI, MPICH and Intel MPI, MVAPICH, PALS, Slurm.
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_MOST = (1 << 62) - 1
_MIB = 1 << 20


def _integer(least: int, most: int = _MOST, *, parse: Callable[[str], int] = int) -> Callable[[Any], int]:
    def convert(value: Any) -> int:
        if isinstance(value, bool):
            raise TypeError
        number = parse(value) if isinstance(value, str) else operator.index(value)
        if not least <= number <= most:
            raise ValueError
        return number

    return convert


def _or_none(convert: Callable[[Any], int]) -> Callable[[Any], int | None]:
    return lambda value: None if str(value).strip().lower() in ("none", "unlimited") else convert(value)


def _one_of(*choices: str) -> Callable[[Any], str]:
    return lambda value: choices[choices.index(str(value).strip().lower())]


def _flag(value: Any) -> bool:
    return ("0", "false", "no", "off", "1", "true", "yes", "on").index(str(value).strip().lower()) >= 4


def _or_automatic(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: AUTOMATIC if str(value).strip().lower() == AUTOMATIC else convert(value)


def _seconds(value: Any) -> float:
    text = str(value).strip().lower()
    seconds = float(text[:-2]) / 1000 if text.endswith("ms") else float(text.removesuffix("s"))
    if not 0 < seconds <= 86400:
        raise ValueError
    return seconds


_size = _integer(0, parse=parse_size)
_SIZE = "a size, such as 4096 or '64 MiB'"


class Setting(NamedTuple):
    convert: Callable[[Any], Any]
    form: str
    default: Any
    help: str


SETTINGS: Mapping[str, Setting] = {
    "cache": Setting(
        _one_of(*CACHE_MODES),
        "auto, owner, held, manual or off",
        "auto",
        "What happens to a region that nobody holds",
    ),
    "monitor": Setting(
        _one_of("auto", "userfaultfd", "hooks", "off"),
        "auto, userfaultfd, hooks or off",
        "auto",
        "How cache='auto' sees memory being unmapped",
    ),
    "max_watched_mappings": Setting(
        _integer(0), "a count", 1024, "The most mappings that userfaultfd's watches may add to the process"
    ),
    "max_regions": Setting(_or_none(_integer(0)), "a count or None", None, "The most regions of each pool"),
    "max_bytes": Setting(
        _or_none(_size), f"{_SIZE}, or None", None, "The most registered bytes of each pool"
    ),
    "max_idle_bytes": Setting(
        _or_automatic(_or_none(_size)),
        f"{_SIZE}, None or auto",
        AUTOMATIC,
        "The most bytes in a runtime's idle regions; auto is a rank's share of a quarter of RLIMIT_MEMLOCK",
    ),
    "num_callers": Setting(
        _integer(1, 500), "1 to 500", 1, "The frames recorded for a call site; leak checks raise it"
    ),
    "finalize_timeout": Setting(
        _seconds, "seconds, above 0 and up to a day", 5.0, "How long teardown waits for one call"
    ),
    "pool_max_bytes": Setting(
        _or_none(_size), f"{_SIZE}, or None", None, "The budget for the chunks of each heap"
    ),
    "pool_reserve_bytes": Setting(
        _size, _SIZE, 0, "Mapped and registered at start for Runtime.alloc, and kept"
    ),
    "pool_chunk_bytes": Setting(
        _size, _SIZE, 256 << 10, "A heap's first chunk; later ones grow with the heap"
    ),
    "pool_spare_bytes": Setting(
        _or_automatic(_size),
        f"{_SIZE}, or auto",
        AUTOMATIC,
        "The empty chunks that each heap keeps; auto is 64 MiB, or max_idle_bytes if that is less",
    ),
    "huge_pages": Setting(
        _one_of("off", "transparent", "explicit"),
        "off, transparent or explicit",
        "off",
        "Huge pages for chunks",
    ),
    "numa_node": Setting(
        _or_none(_integer(0, 1023)), "a node's number or None", None, "The NUMA node that chunks are bound to"
    ),
    "shared": Setting(
        _flag, "True or False", False, "Back chunks with memfds, so that another process can map a block"
    ),
    "checking": Setting(
        _or_automatic(_flag),
        "True, False or auto",
        AUTOMATIC,
        "Red zones, poison and a quarantine for blocks; auto is on under the leakcheck command",
    ),
    "red_zone_bytes": Setting(
        _integer(0, 4096, parse=parse_size), "a size up to 4096", 64, "Checked on each side of a block"
    ),
    "quarantine_bytes": Setting(
        _size, _SIZE, 16 * _MIB, "The freed blocks that checking keeps from reuse, in each heap"
    ),
}


class Settings(TypedDict, total=False):
    """The same, for a type checker. A test keeps the two in step."""

    cache: CacheMode
    monitor: Literal["auto", "userfaultfd", "hooks", "off"]
    max_watched_mappings: int
    max_regions: int | None
    max_bytes: int | str | None
    max_idle_bytes: int | str | None
    num_callers: int
    finalize_timeout: float | str
    pool_max_bytes: int | str | None
    pool_reserve_bytes: int | str
    pool_chunk_bytes: int | str
    pool_spare_bytes: int | str
    huge_pages: Literal["off", "transparent", "explicit"]
    numa_node: int | None
    shared: bool
    checking: bool | Literal["auto"]
    red_zone_bytes: int | str
    quarantine_bytes: int | str


def local_ranks() -> int:
    for variable in _LOCAL_SIZE_VARIABLES:
        # Slurm lists every node, as in "4(x2),3". The largest is the safe choice.
        counts = [part.partition("(")[0].strip() for part in os.environ.get(variable, "").split(",")]
        if ranks := max((int(count) for count in counts if count.isdecimal() and len(count) < 10), default=0):
            return ranks
    return 1


def convert(name: str, value: Any, origin: str = "") -> Any:
    if name not in SETTINGS:
        raise TypeError(
            f"unknown setting {name!r}.{did_you_mean(name, SETTINGS)} The settings are {', '.join(SETTINGS)}."
        )
    try:
        return SETTINGS[name].convert(value)
    except (ValueError, TypeError):
        raise ValueError(f"{origin or name} must be {SETTINGS[name].form}, not {value!r:.80}") from None


def read_settings(arguments: Mapping[str, Any]) -> SimpleNamespace:
    """Arguments come before the environment, and that before the defaults."""
    values = {name: setting.default for name, setting in SETTINGS.items()}
    for variable in [
        name for name in os.environ if name.startswith("MPOOL_") and name not in _OTHER_VARIABLES
    ]:
        name = variable.removeprefix("MPOOL_").lower()
        if name not in SETTINGS:
            near = did_you_mean(name, SETTINGS)
            warnings.warn(
                f"{variable} is not a setting of mpool, and is ignored.{near}", RuntimeWarning, stacklevel=3
            )
        elif name not in arguments and os.environ[variable].strip():
            values[name] = convert(name, os.environ[variable], variable)
    values.update({name: convert(name, value) for name, value in arguments.items()})
    return SimpleNamespace(**values)
