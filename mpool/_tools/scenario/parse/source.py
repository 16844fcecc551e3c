"""From a file's bytes to lines of words, however people typed and saved it."""

import io
import os
import re
import stat
from collections.abc import Iterator
from json import detect_encoding

from leakcheck._spi import InputError

MAX_FILE_BYTES = 256 << 20
MAX_LINE_CHARACTERS = 4096

_QUOTED = re.compile(r"""(?<![^\s=])(?:"([^"]*)"|'([^']*)'|\u201c([^\u201d]*)\u201d)|#""")
_MAY_NEED_JOINING = re.compile(r"[=,+*<>]\s|\s[=,+*]|[0-9_.]\s+[kmgtbs]", re.IGNORECASE)
# A sign does not reach over to the next option: `name=hca* regions=6` is two words.
_LOOSE_SIGN = re.compile(r"\s*([=,+*])(?:\s++(?![\w-]+\s*=))?|([<>])\s+")
_ENDS_IN_NUMBER = re.compile(r"(?:.*[-=+*<>,])?[0-9][0-9_.,]*")
_UNIT = re.compile(r"(?:[kmgt](?:i?b|i)?|b|bytes?|m?s)(?:[+*,].*)?", re.IGNORECASE)
# Byte order marks, zero-width spaces and the end-of-file mark of DOS.
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))


class Mistake(Exception):
    """A scenario is malformed. `line` is 0 until someone who knows it adds it."""

    def __init__(self, cause: str, line: int = 0) -> None:
        super().__init__(cause)
        self.line = line


class Quoted(str):
    """A word that was in quotes, and so is neither a keyword nor an option."""

    __slots__ = ()


def lines_of(path: str) -> Iterator[str]:
    """One at a time, so that a file of any length takes bounded memory."""
    try:
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise InputError("is not a regular file. A scenario is read twice, so save it to one")
        if found.st_size > MAX_FILE_BYTES:
            raise InputError(
                f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Use `repeat`, or split it"
            )
        with (
            open(path, "rb") as file,
            io.TextIOWrapper(file, detect_encoding(file.peek(4)), "replace") as text,
        ):
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                yield line
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None


def _plain_words(text: str) -> list[str]:
    if not _MAY_NEED_JOINING.search(text):
        return text.split()
    words: list[str] = []
    for word in _LOOSE_SIGN.sub(r"\1\2", text).split():
        if words and _UNIT.fullmatch(word) and _ENDS_IN_NUMBER.fullmatch(words[-1]):
            words[-1] += word
        else:
            words.append(word)
    return words


def words_of(line: str) -> list[str]:
    """Without the comment. `4 KiB`, `a + 8` and `pool = x` each become one word."""
    if len(line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
        raise Mistake(
            f"this line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Write one step a line"
        )
    if "\0" in line:
        raise Mistake("this is not text: it holds a NUL character. Save the file as UTF-8")
    if not line.isascii() or "\x1a" in line:
        line = line.translate(_INVISIBLE)
    if '"' not in line and "'" not in line and line.isascii():
        return _plain_words(line.partition("#")[0])
    words: list[str] = []
    position, end = 0, len(line)
    for match in _QUOTED.finditer(line):
        if match.lastindex is None:
            end = match.start()
            break
        before = _plain_words(line[position : match.start()])
        if before and before[-1].endswith("="):
            words += [*before[:-1], before[-1] + match[match.lastindex]]
        else:
            words += [*before, Quoted(match[match.lastindex])]
        position = match.end()
    rest = line[position:end]
    if '"' in rest:
        raise Mistake('a quotation is not closed. Add the second "')
    return words + _plain_words(rest)
