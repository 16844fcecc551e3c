"""Every step of the language: its arguments, its options, and what it needs around it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from btl._spi import RULES
from leakcheck._spi import LEAK_KINDS
from mpool._base.settings import CACHE_MODES
from mpool._tools.scenario.parse import values

MAX_REPEATS = 10_000_000
MAX_THREADS = 64
MAX_RANGES = 1_000_000
OWNED_KINDS = ("array", "shared-buffer")

_count = values.number("a count", 0, MAX_REPEATS)
_byte = values.number("a byte", 0, 255)

# By the word that stands for the argument in a usage line.
ARGUMENTS: Mapping[str, Callable[[str], Any]] = {
    "NEW": values.name,
    "VAR": values.name,
    "HEAP": values.identifier,
    "PLACE": values.place,
    "SIZE": values.size,
    "AMOUNT": values.amount,
    "COUNT": _count,
    "THREADS": values.number("a count of threads", 1, MAX_THREADS),
    "SECONDS": values.seconds,
    "BYTE": _byte,
    "NAME": str,
    "TEXT": str,
    "TRANSPORT": str,
    "POOL": str,
    "TARGET": str,
    "COUNTER": values.identifier,
    "EVENT": values.identifier,
    "as": values.one_of("word", "as"),
    "CALL": values.one_of("call", "register", "deregister", "open", "close"),
    "CALLS": values.call_pattern,
    "ERRNO": values.error_number,
    "ERROR": values.error_name,
    "KIND": values.one_of("leak kind", *LEAK_KINDS),
    "STATE": values.one_of("pool state", "owned", "orphaned", "detached", "closed", "absent"),
    "FEATURE": values.feature,
}

OPTIONS: Mapping[str, Callable[[str], Any]] = {
    "runtime": values.identifier,
    "pool": str,
    "transports": str,
    "devices": values.devices,
    "backend": values.backend,
    "options": str,
    "capacity": values.size,
    "alignment": values.size,
    "access": values.access,
    "permanent": values.flag,
    "timeout": values.seconds,
    "kind": values.one_of("kind of memory", "private", "shared", "readonly", "heap", *OWNED_KINDS),
    "like": values.one_of("kind of object", "array", "buffer"),
    "idle-for-owners": values.flag,
    "memory": values.memory,
    "cache": values.one_of("cache mode", *CACHE_MODES),
    "whole": values.flag,
    "granule": values.size,
    "count": values.number("a count", 0, MAX_RANGES),
    "stride": values.size,
    "hit-only": values.flag,
    "after": values.identifier,
    "byte": _byte,
    "label": str,
    "heap": values.identifier,
    "align-offsets": values.flag,
    "nth": values.number("nth", 1, 1 << 40),
    "until": values.error_names,
    "status": values.error_number,
    "within": values.seconds,
    "blocks": _count,
    "records": _count,
    "line": values.number("a line", 1, 1 << 31),
}
TRAIT_OPTIONS: Mapping[str, Callable[[str], Any]] = {
    "alignment": values.size,
    "overlap": values.flag,
    "max-region-bytes": values.size,
    "max-regions": values.number("a count", 1, 1 << 40),
    "access": values.access,
    "by-address": values.flag,
    "keep-idle": values.flag,
    "needs-writable": values.flag,
    "max-transfer-bytes": values.size,
    **{
        name: values.hint(name)
        for name in ("memory", "threading", "capabilities", "addressing", "modes", "progress")
    },
}
HINT_OPTIONS = {values.keyword(name): values.hint(name) for name in RULES}

MEMORY, OBJECT, BLOCK, VIEW = "memory", "object", "block", "view"
HOLD, HEAP, PIN = "registration", "heap", "pin"
_BYTES = (MEMORY, OBJECT, BLOCK, VIEW)


class Form(NamedTuple):
    arguments: str = ""  # [Brackets] mark what is optional, and ... what repeats.
    options: str = ""
    makes: str = ""  # The kind of variable that NEW is.
    takes: tuple[str, ...] = ()  # The kinds that VAR and PLACE may be.
    ends: bool = False  # Whether it is the last use of its variable, misuse aside.
    needs_runtime: bool = False
    has_body: bool = False
    own_options: Mapping[str, Callable[[str], Any]] = {}  # Named as in the library, and read in its way.

    def readers(self) -> dict[str, Callable[[str], Any]]:
        """Returns the function that reads each of the step's options, by the option's name."""
        return {**{option: OPTIONS[option] for option in self.options.split()}, **self.own_options}


def _on_runtime(arguments: str = "", options: str = "", **more: Any) -> Form:
    return Form(arguments, f"{options} runtime".strip(), needs_runtime=True, **more)


_REGISTERING = "pool access cache permanent granule label"
_ALLOCATING = "pool heap alignment timeout label"

FORMS: Mapping[str, Form] = {
    # Setting up
    "transport": Form("NAME", "devices backend options capacity idle-for-owners", own_options=TRAIT_OPTIONS),
    "set": Form("NAME TEXT"),
    "hints": Form(own_options=HINT_OPTIONS),
    "require": Form("FEATURE"),
    "tolerate": Form(),
    "fail": Form("TARGET CALL ERRNO", "nth"),
    # The runtime
    "init": Form("", "transports runtime"),
    "finalize": _on_runtime(),
    "exit": _on_runtime(),
    "load": _on_runtime("TRANSPORT"),
    "unload": _on_runtime("NAME"),
    "close-module": _on_runtime("NAME"),
    # Blocks
    "alloc": _on_runtime("NEW SIZE", f"{_ALLOCATING} permanent", makes=BLOCK),
    "try-alloc": _on_runtime("NEW SIZE", f"{_ALLOCATING} permanent", makes=BLOCK),
    "alloc-many": _on_runtime("NEW SIZE", f"{_ALLOCATING} permanent count", makes=BLOCK),
    "empty": _on_runtime("NEW SIZE", _ALLOCATING, makes=VIEW),
    "numpy-array": _on_runtime("NEW SIZE", "pool heap label", makes=VIEW),
    "heap": _on_runtime("NEW VAR", "pool permanent label align-offsets", makes=HEAP, takes=(*_BYTES, HOLD)),
    "runtime-heap": _on_runtime(
        "NEW VAR", "permanent label align-offsets", makes=HEAP, takes=(*_BYTES, HOLD)
    ),
    "extend": Form("HEAP VAR", takes=(*_BYTES, HOLD)),
    "close": Form("VAR", takes=(HEAP,), ends=True),
    "free-many": _on_runtime("VAR...", "pool heap", takes=(BLOCK,), ends=True),
    "free": _on_runtime("PLACE", "pool heap", takes=(BLOCK, MEMORY), ends=True),
    "set-aside": Form("VAR", takes=(BLOCK,)),
    "return": Form("VAR", takes=(BLOCK,), ends=True),
    "view": Form("NEW VAR", makes=VIEW, takes=(BLOCK,)),
    "share": Form("NEW VAR", makes=VIEW, takes=(BLOCK,)),
    "address": Form("VAR", takes=(BLOCK,)),
    "drop": Form("VAR", takes=(*_BYTES, HOLD, HEAP, PIN), ends=True),
    "reserve": _on_runtime("SIZE", "pool"),
    "trim": _on_runtime(),
    "check": _on_runtime(),
    # The program's memory
    "map": Form("NEW SIZE", "kind memory", makes=MEMORY),
    "unmap": Form("PLACE [SIZE]", takes=(MEMORY,), ends=True),
    "remap": Form("PLACE [SIZE]", takes=(MEMORY,)),
    "discard": Form("PLACE [SIZE]", takes=(MEMORY,)),
    "move": Form("PLACE [SIZE]", takes=(MEMORY,)),
    "resize": Form("VAR SIZE", takes=(MEMORY,)),
    "object": Form("NEW PLACE [SIZE]", "like", makes=OBJECT, takes=(MEMORY,)),
    "destroy": Form("VAR", takes=(OBJECT,), ends=True),
    "write": Form("PLACE [SIZE]", "byte", takes=_BYTES),
    "track": Form("PLACE [SIZE]", "label", takes=_BYTES),
    "untrack": Form("PLACE", takes=_BYTES),
    # The cache
    "register": _on_runtime("NEW PLACE [SIZE]", f"{_REGISTERING} whole", makes=HOLD, takes=_BYTES),
    "register-many": _on_runtime("NEW PLACE SIZE", f"{_REGISTERING} count stride", makes=HOLD, takes=_BYTES),
    "acquire": _on_runtime("NEW PLACE [SIZE]", "pool access hit-only", makes=HOLD, takes=_BYTES),
    "release": Form("VAR", "after", takes=(HOLD,), ends=True),
    "pin": _on_runtime("NEW PLACE [SIZE]", "pool label", makes=PIN, takes=(MEMORY, OBJECT)),
    "unpin": _on_runtime("VAR", "pool", takes=(MEMORY, OBJECT)),
    "invalidate": _on_runtime("PLACE [SIZE]", "pool", takes=_BYTES),
    "flush": _on_runtime("", "pool"),
    "progress": _on_runtime("", "pool"),
    "send": Form("VAR", "pool", takes=(BLOCK, HOLD, PIN)),
    "receive": Form("VAR", "pool byte", takes=(BLOCK, HOLD, PIN)),
    "use": _on_runtime("PLACE [SIZE]", "pool", takes=_BYTES),
    # Control
    "repeat": Form("COUNT [as] [COUNTER]", "until", has_body=True),
    "thread": _on_runtime("[THREADS] [as] [COUNTER]", has_body=True),
    "join": Form(),
    "fork": Form(has_body=True),
    "during": Form("TARGET CALL", "nth", has_body=True),
    "on-close": Form("TRANSPORT", has_body=True),
    "on-deregister": _on_runtime("", "pool", has_body=True),
    "signal": Form("EVENT"),
    "wait": Form("EVENT"),
    "sleep": Form("SECONDS"),
    "hang": Form(),
    "interrupt": Form(),
    "raise": Form(),
    "end": Form(),
    # Of the step before
    "expect hit": Form("", "pool"),
    "expect miss": Form("", "pool"),
    "expect error": Form("ERROR [TEXT]", "status runtime"),
    "expect calls": Form("CALLS..."),
    # Of the present
    "expect pool": _on_runtime("POOL STATE"),
    "expect stat": _on_runtime("NAME AMOUNT", "pool heap"),
    "expect live": Form("TARGET AMOUNT", "within"),
    "expect loaded": Form("TRANSPORT"),
    "expect unloaded": Form("TRANSPORT"),
    "expect segments": Form("VAR AMOUNT", "pool", takes=(BLOCK, HOLD, PIN)),
    "expect data": Form("PLACE SIZE BYTE", takes=_BYTES),
    "expect apart": Form("VAR VAR", takes=_BYTES),
    "expect overlap": Form("VAR VAR", takes=_BYTES),
    "expect signals": Form("EVENT AMOUNT"),
    "expect threads": Form("AMOUNT"),
    "expect warning": Form("TEXT"),
    # Of the report
    "expect clean": _on_runtime(),
    "expect leak": _on_runtime("KIND SIZE", "blocks records line"),
    "expect report": _on_runtime("TEXT"),
}
PLACEHOLDERS = {name: form.arguments.split() for name, form in FORMS.items()}
CALLBACKS = ("during", "on-close", "on-deregister")
LOOKUPS = ("register", "register-many", "acquire", "alloc", "try-alloc", "alloc-many", "empty", "pin")
_FOR_THE_REPLAY = {"runtime", "pool", "heap", "count", "stride", "whole", *FORMS["transport"].options.split()}


class Step(NamedTuple):
    line: int
    name: str
    arguments: tuple[Any, ...]  # None for one that was left out.
    options: Mapping[str, Any]
    words: Sequence[str] = ()  # Its arguments and options, as they were typed.
    body: tuple["Step", ...] = ()

    @property
    def is_expectation(self) -> bool:
        return self.name.startswith("expect ")


def as_keywords(step: Step) -> dict[str, Any]:
    """Returns the step's options that are passed to the library unchanged, as keyword arguments."""
    return {
        name.replace("-", "_"): value for name, value in step.options.items() if name not in _FOR_THE_REPLAY
    }


def usage(name: str) -> str:
    form = FORMS[name]
    return f"{name} {form.arguments}".replace("[as] [COUNTER]", "[as COUNTER]").replace("NEW", "NAME").strip()
