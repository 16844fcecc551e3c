"""Checks on what comes in from files and the command line."""

from json import detect_encoding


class InputError(Exception):
    """A bad option or file. The command prints the message and exits with `status`."""

    status = 2


def read_text(path: str, *, max_bytes: int) -> str:
    """Reads a file that a person may have saved on any system, and ends its lines in a plain newline."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if len(data) > max_bytes:
        raise InputError(f"{path}: is larger than the limit of {max_bytes >> 20} MiB")
    encoding = detect_encoding(data)
    text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")
