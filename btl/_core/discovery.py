"""Matching devices against hints, in the manner of fi_getinfo.

An unset hint matches anything. What is asked for must be offered; what a device requires must be accepted.
"""

import fnmatch
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from btl._core.bits import ADDRESS_LIMIT, has_all, is_integer
from btl._core.contract import Component, Device
from btl._core.errors import UnavailableError, did_you_mean
from btl._core.regions import MEMORY_KINDS, Access
from btl._core.traits import ADDRESSING_MODES, CAPABILITIES, MODES, PROGRESS_MODES, THREADING_LEVELS

_MAX_NAME = 256


def _words(choices: Iterable[str]) -> Callable[[Any], tuple[str, ...]]:
    known = tuple(choices)

    def read(value: Any) -> tuple[str, ...]:
        given = value.replace("|", ",").replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(given, Iterable) or isinstance(given, bytes):
            raise ValueError(f"takes words among {', '.join(known)}, not {value!r:.80}")
        words = {str(word).lower().replace("-", "_") for word in given} - {"none"}
        for word in sorted(words.difference(known)):
            raise ValueError(f"takes {', '.join(known)}, not {word!r:.80}.{did_you_mean(word, known)}")
        return tuple(word for word in known if word in words)

    return read


def _word(choices: Iterable[str]) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if len(words := _words(choices)(value)) != 1:
            raise ValueError(f"takes one of {', '.join(choices)}, not {value!r:.80}")
        return words[0]

    return read


_ACCESS_WORDS = {name.lower(): flag for name, flag in Access.__members__.items() if flag}


def _access(value: Any) -> Access:
    if isinstance(value, int) and not isinstance(value, bool) and 0 <= value <= Access.ALL:
        return Access(value)
    return Access(sum({bit for word in _words(_ACCESS_WORDS)(value) for bit in _ACCESS_WORDS[word]}))


def _count(value: Any) -> int:
    if not (is_integer(value) and 0 <= operator.index(value) < ADDRESS_LIMIT):
        raise ValueError("takes a whole number from 0 to 2**64 - 1")
    return operator.index(value)


def _pattern(value: Any) -> str:
    if not (isinstance(value, str) and value.strip() and value.isprintable() and len(value) <= _MAX_NAME):
        raise ValueError(f"takes 'transport' or 'transport:device', with * and ?, not {value!r:.80}")
    return value.strip()


def _name_matches(name: str, pattern: str) -> bool:
    # A part that only one side has is no mismatch: "ofi" takes every device of it.
    return all(map(fnmatch.fnmatchcase, name.split(":", 1), pattern.split(":", 1)))


def _modes(device: Device) -> tuple[str, ...]:
    implied = {
        "no_overlap": not device.overlap,
        "by_address": device.by_address,
        "writable": device.needs_writable,
    }
    return tuple(mode for mode in MODES if mode in device.modes or implied.get(mode))


def _includes(offered: Iterable[str], asked: Iterable[str]) -> bool:
    return set(offered) >= set(asked)


def _at_least(levels: tuple[str, ...]) -> Callable[[str, str], bool]:
    return lambda offered, asked: levels.index(offered) >= levels.index(asked)


def _reaches(cap: int | None, asked: int) -> bool:
    return cap is None or cap >= asked


class Rule(NamedTuple):
    """How one hint is read, and how it is compared with a device."""

    read: Callable[[Any], Any]  # Returns the hint's normal form, or raises ValueError.
    offered: Callable[[Device], Any]  # Returns the device's value.
    satisfies: Callable[[Any, Any], bool]  # Takes the device's value and then the hint's.
    help: str
    verbs: tuple[str, str] = ("supported", "requested")  # How a rejection introduces those two values.
    unset: str = "none"  # How a device's value of None is shown.

    @property
    def is_number(self) -> bool:
        return self.read is _count


def _size(trait: str, help: str) -> Rule:
    return Rule(_count, operator.attrgetter(trait), _reaches, help, unset="unlimited")


RULES: Mapping[str, Rule] = {
    "name": Rule(
        _pattern, lambda device: device.name, _name_matches, "transport or transport:device, with * and ?"
    ),
    "capabilities": Rule(
        _words(CAPABILITIES), lambda device: device.capabilities, _includes, ", ".join(CAPABILITIES)
    ),
    "access": Rule(_access, lambda device: device.access, has_all, ", ".join(_ACCESS_WORDS)),
    "memory": Rule(_words(MEMORY_KINDS), lambda device: device.memory, _includes, ", ".join(MEMORY_KINDS)),
    "addressing": Rule(
        _word(ADDRESSING_MODES), lambda device: device.addressing, operator.eq, " or ".join(ADDRESSING_MODES)
    ),
    "modes": Rule(
        _words(MODES),
        _modes,
        lambda required, accepted: _includes(accepted, required),
        f"all that you accept, among {', '.join(MODES)}",
        verbs=("required", "accepted"),
    ),
    "threading": Rule(
        _word(THREADING_LEVELS),
        lambda device: device.threading,
        _at_least(THREADING_LEVELS),
        f"at least {', '.join(THREADING_LEVELS)}",
    ),
    "progress": Rule(
        _word(PROGRESS_MODES),
        lambda device: device.progress,
        _at_least(PROGRESS_MODES),
        f"at least {', '.join(PROGRESS_MODES)}",
    ),
    "region_bytes": _size("max_region_bytes", "the size that one region must be able to have"),
    "transfer_bytes": _size("max_transfer_bytes", "the size that one operation must be able to move"),
    "regions": _size("max_regions", "how many regions must fit at once"),
}


class Hints:
    """What a device must offer, as keywords. An unset hint matches anything.

    The hints are `name`, `capabilities`, `access`, `memory`, `addressing`, `modes`, `threading`, `progress`,
    `region_bytes`, `transfer_bytes` and `regions`.
    """

    __slots__ = ("_given",)

    def __init__(self, **hints: Any) -> None:
        given = {}
        for name, value in hints.items():
            if name not in RULES:
                raise TypeError(
                    f"unknown hint {name!r:.80}.{did_you_mean(name, RULES)} The hints are {', '.join(RULES)}."
                )
            try:
                if value is not None:
                    given[name] = RULES[name].read(value)
            except ValueError as problem:
                raise ValueError(f"the hint {name} {problem}") from None
        self._given = {name: given[name] for name in RULES if name in given}

    def __getattr__(self, name: str) -> Any:
        if name not in RULES:
            raise AttributeError(f"there is no hint named {name!r}")
        return self._given.get(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Hints) and self._given == other._given

    def __hash__(self) -> int:
        return hash(tuple(self._given.items()))

    def __repr__(self) -> str:
        return f"btl.Hints({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"


def as_hints(hints: Hints | Mapping[str, Any]) -> Hints:
    if isinstance(hints, Hints):
        return hints
    if not isinstance(hints, Mapping) or not all(isinstance(name, str) for name in hints):
        raise TypeError(f"hints must be a btl.Hints or a mapping from names to values, not {hints!r:.80}")
    return Hints(**hints)


def show(value: object) -> str:
    if isinstance(value, Access):
        value = tuple(str(flag.name).lower() for flag in value)
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _mismatch(name: str, offered: object, asked: object) -> str:
    rule = RULES[name]
    shown = rule.unset if offered is None else show(offered)
    return f"{name}: {rule.verbs[0]} {shown}; {rule.verbs[1]} {show(asked)}"


def offered_by(component: Component, device: Device) -> Mapping[str, Any]:
    """Return what the device offers, under the name of each hint."""
    offered = {name: rule.offered(device) for name, rule in RULES.items()}
    return offered | {"name": f"{component.name}:{device.name}"}


def component_rejections(hints: Hints, component: Component) -> list[str]:
    """Return the reasons why no device of the component can match, as far as is known without opening it."""
    if hints.name is not None and not _name_matches(component.name, hints.name):
        return [_mismatch("name", component.name, hints.name)]
    try:
        component.probe()
    except UnavailableError as error:
        return [str(error)]
    return []


def device_rejections(hints: Hints, component: Component, device: Device) -> list[str]:
    """Return a line for each hint that the device fails, which shows what is supported and what was requested."""
    offered = offered_by(component, device)
    return [
        _mismatch(name, offered[name], asked)
        for name, rule in RULES.items()
        if (asked := getattr(hints, name)) is not None and not rule.satisfies(offered[name], asked)
    ]
