"""The board: one small file in the run folder, which every watched process maps when it starts.

    WATCHED   a byte that is 1 once any process has been watched
    USED      8 bytes that count the bytes of all notes, even of those that did not fit
    EXITS     a bit for each pid, modulo their number, whose count by the kernel was explained at its exit
    NOTES     notes of programs that may not have been watched: a letter, a path and a zero byte

Each name is an offset.
"""

import os
import sys
from enum import Enum
from pathlib import Path

NAME = "board"
WATCHED, USED, EXITS, NOTES, BYTES = 0, 8, 16, 1 << 14, 1 << 15


class Note(Enum):
    STATIC = "S"
    FOREIGN = "F"  # Built for another architecture or another C library.
    MAY_GAIN_PRIVILEGE = "P"
    SHUT_OUT = "U"  # It cannot reach the watcher or the run folder.
    OLD_VERSION = "V"


def create(folder: Path) -> None:
    # The zeros are written out, because a store to a hole on a full disk is a SIGBUS.
    (folder / NAME).write_bytes(bytes(BYTES))
    (folder / NAME).chmod(folder.stat().st_mode & 0o666)


class Board:
    def __init__(self, folder: Path) -> None:
        try:
            self._data = (folder / NAME).read_bytes().ljust(BYTES, b"\0")
        except OSError:  # The run has lost its files, which is reported as damage.
            self._data = b"\1".ljust(BYTES, b"\0")
        self.was_any_watched = bool(self._data[WATCHED])
        self.is_full = int.from_bytes(self._data[USED:EXITS], sys.byteorder) > BYTES - NOTES

    def was_explained_at_exit(self, pid: int) -> bool:
        byte, bit = divmod(pid % (8 * (NOTES - EXITS)), 8)
        return bool(self._data[EXITS + byte] >> bit & 1)

    def notes(self) -> list[tuple[Note, str]]:
        letters = {note.value: note for note in Note}
        texts = sorted(set(os.fsdecode(self._data[NOTES:]).split("\0")))
        return [(letters[text[0]], text[1:]) for text in texts if text[:1] in letters]
