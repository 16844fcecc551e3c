"""Finding a scenario's mistakes before any of it runs, and what the replay needs to know in advance."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from btl._spi import did_you_mean
from mpool._base.settings import SETTINGS, convert
from mpool._tools.scenario.parse import language, transports, values
from mpool._tools.scenario.parse.language import BLOCK, FORMS, HEAP, HOLD, MEMORY, OBJECT, PIN, VIEW, Step
from mpool._tools.scenario.parse.names import Names
from mpool._tools.scenario.parse.source import Mistake
from mpool._tools.scenario.parse.values import Name, Place

MAX_STEPS = 100_000_000
MAX_TRANSPORTS = 64
MAIN = "main"

_OUTERMOST = ("transport", "require", "tolerate", "exit")
_TARGETS = {"POOL", "TRANSPORT", "TARGET"}
_NAME_TARGETS = {name for name, words in language.PLACEHOLDERS.items() if _TARGETS.intersection(words)}
_ENDED_BY = {MEMORY: "unmap", OBJECT: "destroy", BLOCK: "free", VIEW: "drop", HOLD: "release", HEAP: "close"}
_ENDED_BY[PIN] = "drop"
_ON_AN_EVENT = ("wait", "expect signals")
_OF_THE_STEP_BEFORE = ("expect hit", "expect miss", "expect error", "expect calls")


def setting(name: str, text: str) -> tuple[str, Any]:
    known = name.lower().replace("-", "_")
    if known not in SETTINGS:
        raise values.unknown("setting", name, SETTINGS)
    try:
        return known, convert(known, text)
    except ValueError as error:
        raise Mistake(str(error)) from None


class Outline:
    """What is known of a scenario before it runs. Making one raises `Mistake` if the steps are malformed."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self.steps = 0  # How many will run, counting every repetition of a loop.
        self.last_action = 0  # The line of the last outermost step that is no expectation.
        self.room: dict[str, int] = {}  # For the mappings that a `remap` makes larger.
        self.implies_transport = True
        self._layouts: dict[str, dict[str, int]] = {}
        self._variables = Names[tuple[str, int]]()  # A kind and a size.
        self._running: dict[str, int] = {}  # The line that started each runtime, or 0 once it is finalized.
        self._too_late: Step | None = None  # A `set` or `hints` that no `init` follows.
        self._exit = 0
        self._init_may_fail = False
        self._tolerates = False
        self._unknown_name: Mistake | None = None  # The last action's, unless an `expect error` follows.
        self._signalled: set[str] = set()
        self._unsignalled: dict[tuple[str, str], int] = {}  # The first line of each step on such an event.
        self._visit_all(steps, (), (), 1)
        if not self.steps:
            raise Mistake("there is no step in this file. Write one a line, such as `alloc a 1MiB`", 1)
        if late := self._too_late:
            raise Mistake(f"this `{late.name}` comes after the runtime has started. Move it up", late.line)
        if self._unknown_name:
            raise self._unknown_name
        for (name, event), line in self._unsignalled.items():
            hint = did_you_mean(event, islice(self._signalled, 1000))
            # A `wait` for an event that is like no other is a way to block.
            if hint or name == "expect signals":
                raise Mistake(f"no step signals the event {values.shown(event)}.{hint}", line)

    def _visit_all(
        self, steps: Iterable[Step], inside: tuple[str, ...], counters: tuple[str, ...], times: int
    ) -> None:
        before = ""
        for step in steps:
            try:
                self._visit(step, before, inside, counters, times)
            except Mistake as mistake:
                raise Mistake(str(mistake), mistake.line or step.line) from None
            if not step.is_expectation:
                before = step.name
                self.last_action = step.line if not inside else self.last_action

    def _visit(
        self, step: Step, before: str, inside: tuple[str, ...], counters: tuple[str, ...], times: int
    ) -> None:
        form = FORMS[step.name]
        self.steps += times
        if self.steps > MAX_STEPS:
            raise Mistake(f"the file would run more than the limit of {MAX_STEPS:,} steps. Repeat less")
        self._check_position(step, before, inside)
        self._check_runtime(step)
        self._check_targets(step)
        self._note_event(step)
        if not inside:
            self._check_name_to_close(step)
        if form.takes or form.makes:
            self._check_variables(step, counters)
        if form.has_body:
            repeats, _, counter = step.arguments if step.name in ("repeat", "thread") else (1, None, None)
            running = dict(self._running)
            if step.name == "fork":
                self._running = dict.fromkeys(running, 0)
            inner = (*counters, counter) if counter else counters
            self._visit_all(
                step.body, (*inside, step.name), inner, times * (1 if repeats is None else repeats)
            )
            if step.name == "fork":
                self._running = running

    def _check_position(self, step: Step, before: str, inside: tuple[str, ...]) -> None:
        if self._exit and not step.is_expectation:
            raise Mistake(f"the program exits on line {self._exit}, so only `expect` can follow")
        if inside and step.name in _OUTERMOST:
            raise Mistake(f"`{step.name}` cannot be inside `{inside[-1]}`. Move it out")
        if step.name in ("interrupt", "raise") and set(inside).isdisjoint(language.CALLBACKS):
            raise Mistake(f"`{step.name}` ends a call from inside. Put it in a `during` block")
        if step.name == "join" and set(inside) & {"thread", *language.CALLBACKS}:
            raise Mistake("`join` waits for every thread, so only the main one can. Use `signal` and `wait`")
        if step.name in _OF_THE_STEP_BEFORE and not before:
            raise Mistake(f"`{step.name}` is about the step before it, and there is none")
        if step.name in ("expect hit", "expect miss") and before not in language.LOOKUPS:
            raise Mistake(f"`{step.name}` follows `{before}`. Put it right after a `register`")
        if step.name == "exit":
            self._exit = step.line

    def _check_name_to_close(self, step: Step) -> None:
        """A file may close what does not exist on purpose. Otherwise `mpool explore` would tolerate a misspelling."""
        self._tolerates |= step.name == "tolerate"
        if step.name == "expect error":
            self._unknown_name = None
        elif self._unknown_name and step.name != "expect calls":
            raise self._unknown_name
        elif step.name in ("unload", "close-module") and not self._tolerates:
            name = step.arguments[0]
            kind, target = ("TRANSPORT", name) if step.name == "unload" else ("POOL", name.rpartition(":")[0])
            try:
                self._check_target(kind, target or name)
            except Mistake as mistake:
                self._unknown_name = Mistake(str(mistake), step.line)

    def _note_event(self, step: Step) -> None:
        if step.name == "signal":
            self._signalled.add(step.arguments[0])
            for name in _ON_AN_EVENT:
                self._unsignalled.pop((name, step.arguments[0]), None)
        elif step.name in _ON_AN_EVENT and step.arguments[0] not in self._signalled:
            self._unsignalled.setdefault((step.name, step.arguments[0]), step.line)
        elif (event := step.options.get("after")) and event not in self._signalled:
            self._unsignalled.setdefault(("wait", event), step.line)

    def _check_runtime(self, step: Step) -> None:
        name = step.options.get("runtime", MAIN)
        if step.name == "set":
            setting(*step.arguments)
        if step.name == "expect stat":
            values.statistic(step.arguments[0])
        if step.name in ("set", "hints"):
            self._too_late = self._too_late or (step if self._running else None)
        elif step.name == "init":
            if started := self._running.get(name):
                remedy = "Move `init` up, or name a second one with runtime="
                raise Mistake(f"the runtime has been running since line {started}. {remedy}")
            self._running[name], self._too_late = step.line, None
        elif name != MAIN and name not in self._running:
            raise values.unknown("runtime", name, self._running)
        elif FORMS[step.name].needs_runtime and name not in self._running:
            if self._running:
                raise Mistake(f"say which runtime: add runtime={next(iter(self._running))}")
            self._running[name] = step.line
        if step.name == "hints" or (step.name == "fail" and step.arguments[1] == "open"):
            self._init_may_fail = True
        if step.name == "finalize" or (step.name == "init" and self._init_may_fail):
            self._running[name] = 0

    def _check_targets(self, step: Step) -> None:
        if step.name == "transport":
            return self._declare(step)
        if self._layouts and not step.options and step.name not in _NAME_TARGETS:
            return
        targets = [("POOL", step.options["pool"])] if "pool" in step.options else []
        arguments = zip(language.PLACEHOLDERS[step.name], step.arguments, strict=False)
        targets += [(kind, argument) for kind, argument in arguments if kind in _TARGETS]
        if step.name == "init" and step.options.get("transports", "none").lower() != "none":
            listed = step.options["transports"].removeprefix("^").split(",")
            targets += [("TRANSPORT", name) for name in listed]
        if step.name in ("fail", "during") and step.arguments[1] in ("register", "deregister"):
            targets[-1] = ("POOL", step.arguments[0])
        if not self._layouts and (targets or self._running):
            self._layouts["sim"] = transports.layout_of(transports.IMPLIED)
        for kind, target in targets:
            self._check_target(kind, target)

    def _check_target(self, kind: str, target: str) -> None:
        may_be_pool, may_be_transport = kind != "TRANSPORT", kind != "POOL"
        component, _, device = target.partition(":")
        if may_be_pool and device in self._layouts.get(component, ()):
            return
        if may_be_transport and target in self._layouts:
            return
        pools = [f"{name}:{device}" for name, layout in self._layouts.items() for device in layout]
        known = [*self._layouts] * may_be_transport + pools * may_be_pool
        raise values.unknown("transport" if may_be_transport else "pool", target, known)

    def _declare(self, step: Step) -> None:
        name = step.arguments[0]
        if self.implies_transport and self._layouts:
            raise Mistake("the first `transport` comes after a step that needs one. Move it up")
        if name in self._layouts:
            raise Mistake(
                f"there is a transport named {values.shown(name)} already. Rename it, or use `load`"
            )
        if len(self._layouts) == MAX_TRANSPORTS:
            raise Mistake(f"a file has at most {MAX_TRANSPORTS} transports")
        if "options" in step.options and ".so" not in step.options.get("backend", ""):
            raise Mistake("options= is for a native transport. Add backend=./libmine.so")
        transports.declare(step)
        self._layouts[name], self.implies_transport = transports.layout_of(step), False

    def _check_variables(self, step: Step, counters: tuple[str, ...]) -> None:
        form = FORMS[step.name]
        for position, argument in enumerate(step.arguments):
            if not isinstance(argument, (Name, Place)):
                continue
            name = argument.name if isinstance(argument, Place) else argument
            used = [counter for counter, _ in argument.strides] if isinstance(argument, Place) else []
            for counter in [*used, name.subscript]:
                if isinstance(counter, str) and counter not in counters:
                    hint = did_you_mean(counter, counters) or f" Put the step inside `repeat N as {counter}`."
                    raise Mistake(f"unknown counter {values.shown(counter)}.{hint}")
            if position or not form.makes:
                self._check_use(step, name)
        if heap := step.arguments[0] if step.name == "extend" else step.options.get("heap"):
            heaps = [name for name, (kind, _) in self._variables.values.items() if kind == HEAP]
            if heap not in heaps:
                raise values.unknown("heap", heap, heaps)
            if "pool" in step.options:
                raise Mistake("a heap has its own pool. Leave out pool=")
        if step.name == "alloc-many":
            if step.arguments[0].subscript is not None:
                raise Mistake("`alloc-many` numbers its blocks itself. Give it a name with no [subscript]")
            self._variables.define(f"{step.arguments[0].base}[]", (BLOCK, 0))
        elif form.makes:
            nbytes = step.arguments[1] if step.name == "map" else 0
            if step.name == "map" and not nbytes:
                raise Mistake("a mapping has at least one byte")
            self._variables.define(_key(step.arguments[0]), (form.makes, nbytes))

    def _check_use(self, step: Step, name: Name) -> None:
        form, key = FORMS[step.name], _key(name)
        if key not in self._variables.values:
            known = list(islice(reversed(self._variables.values), 1000))
            same_letters = [each for each in known if each.lower() == key.lower()]
            hint = f" Did you mean {same_letters[0]!r}?" if same_letters else did_you_mean(key, known)
            raise Mistake(
                f"unknown variable {values.shown(key)}.{hint or ' Make it first, with alloc, map or register.'}"
            )
        kind, nbytes = self._variables.values[key]
        if kind not in form.takes:
            hint = f" Did you mean `{_ENDED_BY[kind]} {name.base}`?" if form.ends else ""
            raise Mistake(
                f"`{step.name}` takes {' or '.join(map(_a, form.takes))}, and {values.shown(key)} is {_a(kind)}.{hint}"
            )
        if step.name == "resize" and not step.arguments[1]:
            raise Mistake("memory has at least one byte. Free it with `unmap`")
        if step.name == "remap":
            self._variables.revive(key)
            if (end := (step.arguments[0].offset or 0) + (step.arguments[1] or 0)) > nbytes:
                self.room[name.base] = max(end, self.room.get(name.base, 0))
        elif (
            form.ends and name.subscript is None and is_whole(step) and (step.name, kind) != ("free", MEMORY)
        ):
            self._variables.end(key)


def is_whole(step: Step) -> bool:
    """Says whether the step acts on all of its variable, and not on a part of it."""
    target = step.arguments[0]
    return not (isinstance(target, Place) and (target.offset or target.strides or any(step.arguments[1:])))


def _key(name: Name) -> str:
    return name.base if name.subscript is None else f"{name.base}[]"


def _a(kind: str) -> str:
    return {MEMORY: "a mapping", OBJECT: "an object"}.get(kind, f"a {kind}")
