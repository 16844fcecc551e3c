"""Checks on what comes in from files and the command line."""

import codecs

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class InputError(Exception):
    """A bad option or file. The command prints the message and exits with status 2."""


def read_text(path: str, *, max_bytes: int) -> str:
    """Reads a file that a person may have saved on any system, and ends its lines in a plain newline."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path}: is larger than the limit of {max_bytes >> 20} MiB")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8")
    text = data.decode(encoding, "replace" if encoding == "utf-16" else "surrogateescape")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_shape(value: object, shape: object, where: str) -> None:
    """Raise `ValueError` unless decoded JSON has the given shape.

    A shape is `str`, `int` or `float` (never negative); `[shape]` for a list of any length; a tuple of shapes
    for a list of that length; a dict of shapes for an object with at least those keys; a `range` or
    `frozenset` of allowed values; `Nullable(shape)`; or, for a key that may be absent, `Added(shape)`.
    """
    if isinstance(shape, Nullable):
        if value is not None:
            check_shape(value, shape.shape, where)
    elif isinstance(shape, dict) and isinstance(value, dict):
        for key, inner in shape.items():
            if key in value:
                check_shape(value[key], inner.shape if isinstance(inner, Added) else inner, f"{where}.{key}")
            elif not isinstance(inner, Added):
                raise ValueError(f"{where}.{key} is missing")
    elif isinstance(shape, list) and isinstance(value, list):
        for index, item in enumerate(value):
            check_shape(item, shape[0], f"{where}[{index}]")
    elif isinstance(shape, tuple) and isinstance(value, list) and len(value) == len(shape):
        for index, (item, inner) in enumerate(zip(value, shape, strict=True)):
            check_shape(item, inner, f"{where}[{index}]")
    elif not _is_scalar_of(value, shape):
        raise ValueError(f"{where} cannot be {value!r:.40}")


def _is_scalar_of(value: object, shape: object) -> bool:
    if type(value) is str:
        return shape is str or (isinstance(shape, frozenset) and value in shape)
    if type(value) is int:
        return (
            value in shape if isinstance(shape, range) else (shape in (int, float) and 0 <= value < (1 << 96))
        )
    return type(value) is float and shape is float and 0 <= value < 1e12


class Added:
    def __init__(self, shape: object) -> None:
        self.shape = shape


class Nullable:
    def __init__(self, shape: object) -> None:
        self.shape = shape
