"""The values that steps take. Each reader returns one, or raises `Mistake` with what to write instead."""

import errno
import functools
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import btl
from btl._spi import RULES, did_you_mean, parse_memory
from leakcheck._spi import format_size, parse_size
from mpool._api.stats import FIGURES
from mpool._base import errors
from mpool._tools.scenario.parse.source import Mistake

MAX_SIZE = 1 << 44
MAX_DEVICES = 64
MAX_PORTS = 255
MAX_SECONDS = 30


class StaleError(Exception):
    """A key reaches pages that are no longer the program's."""


# What a step may raise, the most specific first.
RAISED_ERRORS: Mapping[str, type[BaseException]] = {
    "invalid-free": errors.InvalidFreeError,
    "invalid-release": errors.InvalidReleaseError,
    "limit": errors.LimitError,
    "registration": errors.RegistrationError,
    "transport-gone": errors.TransportGoneError,
    "finalized": errors.FinalizedError,
    "unknown-name": errors.UnknownNameError,
    "mpool": errors.MpoolError,
    "unavailable": btl.UnavailableError,
    "value": ValueError,
    "stale": StaleError,
    "interrupted": KeyboardInterrupt,
}
FEATURES = ("monitor", "hooks", "idle-regions")
CALLS = ("open", "register", "deregister", "close", "unload")

_IDENTIFIER = r"[^\W\d]\w*(?:[-.][^\W\d]\w*)*"
_NAME = re.compile(rf"({_IDENTIFIER})(?:\[(?:([0-9]{{1,9}})|({_IDENTIFIER}))\])?")
_TERM = re.compile(r"([-+])([^-+]*)")
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![0-9,]).*")
_COMPARISONS = {"": operator.eq, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class Name(NamedTuple):
    """`a`, `a[3]`, or `a[i]` with a counter."""

    base: str
    subscript: int | str | None = None

    def resolve(self, counters: Mapping[str, int]) -> str:
        if self.subscript is None:
            return self.base
        index = counters[self.subscript] if isinstance(self.subscript, str) else self.subscript
        return f"{self.base}[{index}]"


class Spot(NamedTuple):
    """A place, once its counters have their values."""

    name: str
    offset: int
    is_bare: bool  # It was written with no offset.


class Place(NamedTuple):
    """`a`, `a+8`, `a-8` or `a+i*4k+8`."""

    name: Name
    offset: int | None = None
    strides: tuple[tuple[str, int], ...] = ()

    def resolve(self, counters: Mapping[str, int]) -> Spot:
        offset = (self.offset or 0) + sum(counters[counter] * stride for counter, stride in self.strides)
        return Spot(self.name.resolve(counters), offset, self.offset is None)


class Amount(NamedTuple):
    """`3`, or a bound such as `>=3`."""

    sign: str
    number: int

    def admits(self, value: int) -> bool:
        return bool(_COMPARISONS[self.sign](value, self.number))


def shown(word: str) -> str:
    return repr(word if len(word) <= 60 else f"{word[:57]}...")


def keyword(word: str) -> str:
    return word.lower().replace("_", "-")


def unknown(what: str, word: str, choices: Collection[str]) -> Mistake:
    listed = f" Write one of: {', '.join(choices)}." if choices else " There is none."
    return Mistake(f"unknown {what} {shown(word)}.{did_you_mean(word, choices) or listed}")


def one_of(what: str, *choices: str) -> Callable[[str], str]:
    def read(word: str) -> str:
        if keyword(word) not in choices:
            raise unknown(what, word, choices)
        return keyword(word)

    return read


@functools.lru_cache(maxsize=4096)
def size(word: str) -> int:
    try:
        nbytes = parse_size(word.replace(",", "") if _GROUPED.fullmatch(word) else word)
    except ValueError as error:
        raise Mistake(str(error)) from None
    if nbytes > MAX_SIZE:
        raise Mistake(f"{shown(word)} is past the limit of {format_size(MAX_SIZE)} for a size")
    return nbytes


def number(what: str, least: int, most: int) -> Callable[[str], int]:
    def read(word: str) -> int:
        digits = word.replace(",", "") if _GROUPED.fullmatch(word) else word
        try:
            value = int(digits, 16 if digits[:2].lower() == "0x" else 10)
        except ValueError:
            raise Mistake(
                f"{shown(word)} is not {what}. Write a whole number from {least} to {most:,}"
            ) from None
        if not least <= value <= most:
            raise Mistake(f"{what} must be from {least} to the limit of {most:,}, not {shown(word)}")
        return value

    return read


def amount(word: str) -> Amount:
    sign = next(sign for sign in ("<=", ">=", "<", ">", "") if word.startswith(sign))
    return Amount(sign, size(word[len(sign) :]))


def seconds(word: str) -> float:
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(m?)s?", word.lower())
    if not match or word.lower().endswith("m"):
        raise Mistake(f"{shown(word)} is not a time. Write one such as 2s, 0.5s or 20ms")
    if (value := float(match[1]) / (1000 if match[2] else 1)) > MAX_SECONDS:
        raise Mistake(f"{shown(word)} is past the limit of {MAX_SECONDS} s for a time")
    return value


_yes_or_no = one_of("answer", "yes", "true", "on", "1", "no", "false", "off", "0")
error_name = one_of("error", *RAISED_ERRORS, "invalid-write", "unmapped-while-held", "teardown-failure")


def flag(word: str) -> bool:
    return _yes_or_no(word) in ("yes", "true", "on", "1")


@functools.cache
def transport_names() -> list[str]:
    """Asked once, since it reads every installed package's metadata, which takes longer than an explored run."""
    return btl.names()


def backend(word: str) -> str:
    """Reads a `backend=`. A library or a Python object is looked for only when its step runs."""
    if "/" in word or ":" in word or ".so" in word or word.endswith(".py") or word in transport_names():
        return word
    return one_of("backend", "none", "auto", *transport_names())(word)


def statistic(word: str) -> str:
    if (figure := word.lower().replace("-", "_")) not in FIGURES:
        raise unknown("statistic", word, FIGURES)
    return figure


def feature(word: str) -> str:
    """Reads what a `require` step names: a feature of this machine, or a transport that it can open."""
    if keyword(word) in FEATURES:
        return keyword(word)
    return word if word in transport_names() else one_of("feature", *FEATURES, *transport_names())(word)


def identifier(word: str) -> str:
    if not re.fullmatch(_IDENTIFIER, word):
        raise Mistake(
            f"{shown(word)} is not a name. Write one that starts with a letter, such as a or buffer2"
        )
    return word


def name(word: str) -> Name:
    if not (match := _NAME.fullmatch(word)):
        raise Mistake(f"{shown(word)} is not a name. Write one such as a, buffer2 or h[i]")
    return Name(match[1], int(match[2]) if match[2] else match[3])


def place(word: str) -> Place:
    if word.isidentifier() and word.isascii():
        return Place(Name(word))
    match = _NAME.match(word)
    if not match or word[match.end() : match.end() + 1] not in "+-":
        raise Mistake(f"{shown(word)} is not a place. Write one such as a, a+8 or a+i*4k")
    if match.end() == len(word):
        return Place(name(word))
    offset, strides = 0, []
    for sign, term in _TERM.findall(word, match.end()):
        direction = -1 if sign == "-" else 1
        counter, star, factor = term.partition("*")
        if star and counter[:1].isdigit():
            counter, factor = factor, counter
        if star or term[:1].isalpha():
            strides.append((identifier(counter), direction * size(factor if star else "1")))
        else:
            offset += direction * size(term)
    return Place(name(match[0]), offset, tuple(strides))


def error_number(word: str) -> int:
    if word.lstrip("-")[:1].isdigit():
        return number("an errno", 1, 4095)(word.removeprefix("-"))
    names = [name for name in dir(errno) if name.startswith("E")]
    if (upper := word.removeprefix("-").upper()) not in names:
        near = did_you_mean(word, map(str.lower, names)) or " Write one such as ENOMEM or EIO, or a number."
        raise Mistake(f"unknown errno {shown(word)}.{near}")
    return int(getattr(errno, upper))


def error_names(word: str) -> frozenset[str]:
    return frozenset(map(error_name, word.split(",")))


def access(word: str) -> btl.Access:
    flags = {keyword(name): flag for name, flag in btl.Access.__members__.items()}
    read = one_of("access", *flags)
    return functools.reduce(operator.or_, (flags[read(part)] for part in re.split("[,|]", word)))


def memory(word: str) -> str:
    try:
        return parse_memory(word.lower())
    except ValueError:
        raise Mistake(f"unknown memory {shown(word)}. Write host or cuda:N") from None


def hint(name: str) -> Callable[[str], object]:
    """Makes the reader for a hint's value, which also reads the device trait of the same name."""

    def read(word: str) -> object:
        try:
            return RULES[name].read(size(word) if RULES[name].is_number else word)
        except ValueError as problem:
            raise Mistake(f"{keyword(name)}= {problem}") from None

    return read


def devices(word: str) -> dict[str, int]:
    layout: dict[str, int] = {}
    for part in filter(None, word.split(",") if word.lower() != "none" else ()):
        device, colon, ports = part.rpartition(":")
        if not (device and colon and device.isprintable()):
            raise Mistake(f"{shown(part)} is not DEVICE:PORTS. Write a layout such as devices=hca0:2,hca1:0")
        if device in layout:
            raise Mistake(f"there are two devices named {shown(device)}. Rename one")
        layout[device] = number("a count of ports", 0, MAX_PORTS)(ports)
    if len(layout) > MAX_DEVICES:
        raise Mistake(f"a transport has at most {MAX_DEVICES} devices, not {len(layout)}")
    return layout


def call_pattern(word: str) -> tuple[str, str]:
    """`register`, `deregister:a` or `close:hca0`."""
    call, _, subject = word.partition(":")
    return one_of("call", *CALLS, "none")(call), subject
