"""Every setting's name, type, default and help, and reading them from arguments and the environment."""

import operator
import os
import warnings
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Annotated, Any, Literal, TypedDict, get_args

from btl._spi import did_you_mean
from leakcheck._spi import parse_size

CacheMode = Literal["auto", "owner", "held", "manual", "off"]
CACHE_MODES: tuple[str, ...] = get_args(CacheMode)
AUTOMATIC = "auto"
_NOT_SETTINGS = ("MPOOL_DEBUG", "MPOOL_RECORD")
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

_Form = tuple[Callable[[Any], Any], str]  # What converts a value, and what an error says that it must be.


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _integer(words: str, least: int = 0, most: int = _MOST, parse: Callable[[str], int] = int) -> _Form:
    def convert(value: Any) -> int:
        if isinstance(value, bool):
            raise TypeError
        number = parse(value) if isinstance(value, str) else operator.index(value)
        if not least <= number <= most:
            raise ValueError
        return number

    return convert, words


def _one_of(*choices: str) -> _Form:
    return lambda value: choices[choices.index(_word(value))], f"{', '.join(choices[:-1])} or {choices[-1]}"


def _or_none(form: _Form) -> _Form:
    return (
        lambda value: None if _word(value) in ("none", "unlimited") else form[0](value),
        f"{form[1]}, or None",
    )


def _or_automatic(form: _Form) -> _Form:
    return lambda value: AUTOMATIC if _word(value) == AUTOMATIC else form[0](value), f"{form[1]}, or auto"


def _flag(value: Any) -> bool:
    return ("0", "false", "no", "off", "1", "true", "yes", "on").index(_word(value)) >= 4


def _seconds(value: Any) -> float:
    text = _word(value)
    seconds = float(text[:-2]) / 1000 if text.endswith("ms") else float(text.removesuffix("s"))
    if not 0 < seconds <= 86400:
        raise ValueError
    return seconds


_COUNT = _integer("a count")
_SIZE = _integer("a size, such as 4096 or '64 MiB'", parse=parse_size)
_FLAG = _flag, "True or False"
_SECONDS = _seconds, "seconds, above 0 and up to a day"
_MonitorChoice = Literal["auto", "userfaultfd", "hooks", "off"]
_HugePages = Literal["off", "transparent", "explicit"]


class Settings(TypedDict, total=False):
    """Each has its type for a type checker, and then its form, its default and its help."""

    cache: Annotated[CacheMode, _one_of(*CACHE_MODES), "auto", "What happens to a region that nobody holds"]
    monitor: Annotated[
        _MonitorChoice,
        _one_of(*get_args(_MonitorChoice)),
        "auto",
        "How cache='auto' sees memory being unmapped",
    ]
    max_watched_mappings: Annotated[
        int, _COUNT, 1024, "The most mappings that userfaultfd's watches may add to the process"
    ]
    max_regions: Annotated[int | None, _or_none(_COUNT), None, "The most regions of each pool"]
    max_bytes: Annotated[int | str | None, _or_none(_SIZE), None, "The most registered bytes of each pool"]
    max_idle_bytes: Annotated[
        int | str | None,
        _or_automatic(_or_none(_SIZE)),
        AUTOMATIC,
        "The most bytes in a runtime's idle regions; auto is a rank's share of a quarter of RLIMIT_MEMLOCK",
    ]
    num_callers: Annotated[
        int, _integer("1 to 500", 1, 500), 1, "The frames recorded for a call site; leak checks raise it"
    ]
    finalize_timeout: Annotated[float | str, _SECONDS, 5.0, "How long teardown waits for one call"]
    pool_max_bytes: Annotated[
        int | str | None, _or_none(_SIZE), None, "The budget for the chunks of each heap"
    ]
    pool_reserve_bytes: Annotated[
        int | str, _SIZE, 0, "Mapped and registered at start for Runtime.alloc, and kept"
    ]
    pool_chunk_bytes: Annotated[
        int | str, _SIZE, 256 << 10, "A heap's first chunk; later ones grow with the heap"
    ]
    pool_spare_bytes: Annotated[
        int | str,
        _or_automatic(_SIZE),
        AUTOMATIC,
        "The empty chunks that each heap keeps; auto is 64 MiB, or max_idle_bytes if that is less",
    ]
    huge_pages: Annotated[_HugePages, _one_of(*get_args(_HugePages)), "off", "Huge pages for chunks"]
    numa_node: Annotated[
        int | None,
        _or_none(_integer("a node's number", 0, 1023)),
        None,
        "The NUMA node that chunks are bound to",
    ]
    shared: Annotated[bool, _FLAG, False, "Back chunks with memfds, so that another process can map a block"]
    checking: Annotated[
        bool | Literal["auto"],
        _or_automatic(_FLAG),
        AUTOMATIC,
        "Red zones, poison and a quarantine for blocks; auto is on under the leakcheck command",
    ]
    red_zone_bytes: Annotated[
        int | str, _integer("a size up to 4096", 0, 4096, parse_size), 64, "Checked on each side of a block"
    ]
    quarantine_bytes: Annotated[
        int | str, _SIZE, 16 << 20, "The freed blocks that checking keeps from reuse, in each heap"
    ]


class Setting:
    def __init__(self, form: _Form, default: Any, help: str) -> None:
        (self.convert, self.form), self.default, self.help = form, default, help


SETTINGS = {name: Setting(*hint.__metadata__) for name, hint in Settings.__annotations__.items()}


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
    for variable in [name for name in os.environ if name.startswith("MPOOL_") and name not in _NOT_SETTINGS]:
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
