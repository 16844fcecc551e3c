"""From lines to steps. Only a block's body is ever held in memory."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from btl._spi import did_you_mean
from mpool._tools.scenario.parse import values
from mpool._tools.scenario.parse.language import ARGUMENTS, FORMS, PLACEHOLDERS, Step, usage
from mpool._tools.scenario.parse.source import Mistake, Quoted, words_of

MAX_NESTING = 8
MAX_BLOCK_STEPS = 100_000

_OPTION = re.compile(r"([A-Za-z][\w-]*)=(.*)", re.DOTALL)
_EXPECTATIONS = [name.removeprefix("expect ") for name in FORMS if name.startswith("expect ")]
_KEYWORDS = [*(name for name in FORMS if " " not in name), "expect"]


def _step_name(words: list[str]) -> tuple[str, list[str]]:
    first = values.keyword(words[0])
    if first == "expect":
        if len(words) < 2:
            raise Mistake(f"expect what? Write one of: {', '.join(_EXPECTATIONS)}.")
        if values.keyword(words[1]) not in _EXPECTATIONS:
            raise values.unknown("expectation", words[1], _EXPECTATIONS)
        return f"expect {values.keyword(words[1])}", words[2:]
    if first not in FORMS or " " in first:
        advice = " A comment starts with #; docs/scenarios.md lists the steps."
        raise Mistake(f"unknown step {values.shown(words[0])}.{did_you_mean(words[0], _KEYWORDS) or advice}")
    return first, words[1:]


def _read_options(name: str, given: list[re.Match[str]]) -> dict[str, Any]:
    known, options = FORMS[name].readers(), {}
    for match in given:
        option = values.keyword(match[1])
        # Any step may name a pool, also one that has no use for it.
        if option not in known and option != "pool":
            takes = f" It takes {', '.join(f'{each}=' for each in known)}." if known else " It takes none."
            raise Mistake(
                f"`{name}` has no option {values.shown(match[1])}.{did_you_mean(option, known) or takes}"
            )
        if option in options:
            raise Mistake(f"{option}= is given twice. Remove one")
        options[option] = known.get(option, str)(match[2])
    return options


def _read_arguments(name: str, words: list[str]) -> tuple[Any, ...]:
    placeholders = PLACEHOLDERS[name]
    if words and placeholders[-1:] in (["CALLS..."], ["VAR..."]):
        words = [part for word in words for part in word.split(",") if part] or words
        placeholders = [placeholders[-1].removesuffix("...")] * len(words)
    if len(words) > len(placeholders):
        raise Mistake(f"{values.shown(words[len(placeholders)])} is one word too many. Write `{usage(name)}`")
    for missing in placeholders[len(words) :]:
        if not missing.startswith("[") or (missing == "[COUNTER]" and len(words) == len(placeholders) - 1):
            raise Mistake(f"{missing.strip('[].').replace('NEW', 'NAME')} is missing. Write `{usage(name)}`")
    read = [ARGUMENTS[kind.strip("[]")](word) for kind, word in zip(placeholders, words, strict=False)]
    return (*read, *[None] * (len(placeholders) - len(read)))


def _option_in(word: str) -> re.Match[str] | None:
    return None if isinstance(word, Quoted) else _OPTION.fullmatch(word)


def _spelled(word: str) -> str:
    """Quotes a word where that is needed for it to be read back as the same word."""
    option = _option_in(word)
    prefix, text = (f"{option[1]}=", option[2]) if option else ("", word)
    if not isinstance(word, Quoted) and not re.search(r"[\s#\"']", text):
        return word
    return f"{prefix}'{text}'" if '"' in text else f'{prefix}"{text}"'


@functools.lru_cache(maxsize=4096)
def _parse_line(line: str) -> tuple[str, tuple[Any, ...], dict[str, Any], list[str]] | None:
    if not (words := words_of(line)):
        return None
    name, words = _step_name(words)
    matches = [_option_in(word) for word in words] if "=" in line else []
    options = _read_options(name, [match for match in matches if match]) if matches else {}
    plain = [word for word, match in zip(words, matches, strict=True) if not match] if options else words
    return name, _read_arguments(name, plain), options, words


def parse(lines: Iterable[str]) -> Iterator[Step]:
    """Yields the outermost steps, each with the steps of its body inside it."""
    open_blocks: list[tuple[Step, list[Step]]] = []
    held = 0
    for number, line in enumerate(lines, 1):
        try:
            if (parsed := _parse_line(line)) is None:
                continue
        except Mistake as mistake:
            raise Mistake(str(mistake), number) from None
        step = Step(number, *parsed)
        held = held + 1 if open_blocks else 0
        if held > MAX_BLOCK_STEPS:
            cause = f"this block is longer than the limit of {MAX_BLOCK_STEPS:,} steps. Is its `end` missing?"
            raise Mistake(cause, open_blocks[0][0].line)
        if FORMS[step.name].has_body:
            if len(open_blocks) == MAX_NESTING:
                raise Mistake(
                    f"blocks nest deeper than the limit of {MAX_NESTING}. Is an `end` missing?", number
                )
            open_blocks.append((step, []))
            continue
        if step.name == "end":
            if not open_blocks:
                raise Mistake("this `end` closes no block. Remove it", number)
            step, body = open_blocks.pop()
            step = step._replace(body=tuple(body))
        if open_blocks:
            open_blocks[-1][1].append(step)
        else:
            yield step
    if open_blocks:
        step = open_blocks[-1][0]
        raise Mistake(f"this `{step.name}` is never closed. Add `end` after its last step", step.line)


def text_of(step: Step) -> str:
    """Writes a step as one line, in plain form and without its comment."""
    return " ".join([step.name, *map(_spelled, step.words)])


def with_option(step: Step, option: str, value: str) -> Step:
    """Returns the step with this value for a text option."""
    if option not in step.options:
        step = step._replace(words=[*step.words, f"{option}={value}"])

    def changed(word: str) -> str:
        match = _option_in(word)
        return f"{option}={value}" if match and values.keyword(match[1]) == option else word

    return step._replace(options={**step.options, option: value}, words=list(map(changed, step.words)))


def unparse(step: Step) -> list[str]:
    if not FORMS[step.name].has_body:
        return [text_of(step)]
    return [text_of(step), *(f"    {line}" for inner in step.body for line in unparse(inner)), "end"]
