"""A process's side of the run folder, through which the `leakcheck` command learns what happened.

The command names a private folder in `LEAKCHECK_RUN`. Each writer picks a stem of its own and makes
`STEM.journal` and any number of `STEM.N.book` (see `layout`). The journal holds whatever has no fixed size,
as one JSON array a line, each appended with a single write:

    ["process", pid, started, parent, host, rank, command]    first; writers that agree on pid and started
                                                              (field 22 of /proc/PID/stat) are one process
    ["book", file name]                                       once that table's header is whole
    ["site", number, [[function, file, line, library, address], ...]]    before any record uses it
    ["name", number, text]                                    for the low 16 bits of `Record.owner`, or a label
    ["leaks", [[kind, bytes, blocks, site, indirect bytes, origin, holders], ...]]    of records now JUDGED
    ["error", number, kind, message, site, count, [[title, site], ...]]    replaces one of the same number
    ["warning", kind, message, site, bytes, blocks, holders]
    ["note", text]
    ["kernel", bytes]                                         pinned at exit, beyond what the tables hold
    ["exit"]                                                  whatever was outstanding has been judged

`STEM.stacks` has the "site" entries of passing stacks (see `names`). It is replaced when some are forgotten.

A slot keeps its `site` when it is vacated, which is how a wiped table is told from an emptied one. Records
that no "leaks" entry has judged, NATIVE ones included, are reported as possibly lost. Numbers of sites,
names and errors are the writer's own. A writer that cannot write renames the folder's `intact` to
`broken.PID.ERRNO`, which takes neither a descriptor nor space. `_watcher.protocol` has the native watcher's
additions.

These files call a record table a "book". The word is part of the format, which the command and the program share
even when they come from different installations.
"""

import os
import sys
from collections.abc import Iterable
from itertools import count

from leakcheck._support import procfs

RUN_VARIABLE = "LEAKCHECK_RUN"
CALLERS_VARIABLE = "LEAKCHECK_RUN_CALLERS"
KERNEL_VARIABLE = "LEAKCHECK_RUN_KERNEL_CHECK"
# Set by --trace-children=no, to the command's pid: only its own child, and forks of that, take part.
PARENT_VARIABLE = "LEAKCHECK_RUN_PARENT"
INTACT = "intact"
BROKEN = "broken"
PASSING_SUFFIX = ".stacks"


def _mark_broken(folder: str, error: OSError) -> None:
    try:
        os.rename(os.path.join(folder, INTACT), os.path.join(folder, f"{BROKEN}.{os.getpid()}.{error.errno}"))
    except FileNotFoundError:
        pass  # Another writer was first, or the run is over.
    except OSError:
        print(f"leakcheck: pid {os.getpid()} cannot write its ledger in {folder}: {error}", file=sys.stderr)


class Journal:
    def __init__(self, folder: str) -> None:
        import json

        self._encode = json.JSONEncoder(separators=(",", ":")).encode
        self._folder = folder
        self._pid = os.getpid()
        self._stem = os.path.join(folder, f"{self._pid}-{os.urandom(6).hex()}")
        self._tables = count()
        _, *identity = procfs.this_process()
        self.append("process", self._pid, procfs.start_time(self._pid), *identity)

    def new_table_path(self) -> str:
        return f"{self._stem}.{next(self._tables)}.book"

    def line(self, *entry: object) -> bytes:
        return f"{self._encode(entry)}\n".encode()

    def append(self, *entry: object) -> None:
        self._write(".journal", self.line(*entry))

    def append_passing(self, line: bytes) -> None:
        self._write(PASSING_SUFFIX, line)

    def replace_passing(self, lines: Iterable[bytes]) -> None:
        self._write(".new", b"".join(lines), then_rename_to=PASSING_SUFFIX)

    def _write(self, suffix: str, data: bytes, then_rename_to: str = "") -> None:
        if os.getpid() != self._pid:
            return
        try:
            mode = os.O_TRUNC if then_rename_to else os.O_APPEND
            file = os.open(self._stem + suffix, os.O_WRONLY | os.O_CREAT | mode, 0o600)
            try:
                while data:
                    data = data[os.write(file, data) :]
            finally:
                os.close(file)
            if then_rename_to:
                os.rename(self._stem + suffix, self._stem + then_rename_to)
        except OSError as error:
            self.report_failure(error)

    def report_failure(self, error: OSError) -> None:
        _mark_broken(self._folder, error)


def join_run() -> Journal | None:
    """Returns this process's journal, if the command will report on it."""
    folder = os.environ.get(RUN_VARIABLE)
    if not folder or not os.access(folder, os.W_OK):
        return None
    try:
        parent = os.environ.get(PARENT_VARIABLE)
        if parent and str(procfs.launcher()) != parent:
            return None
        return Journal(folder)
    except OSError as error:
        _mark_broken(folder, error)
        return None
