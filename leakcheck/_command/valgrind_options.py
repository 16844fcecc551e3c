"""What is valgrind's among the options: those that mean nothing here, and the places where its users keep theirs."""

import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from leakcheck._support.input import InputError, read_text

# As of valgrind 3.27, with those of --help-debug. Existing command lines carry them, so they are let through.
WITHOUT_EFFECT = re.compile(
    "alignment|allow-mismatched-debuginfo|aspace-minaddr|avg-transtab-entry-size|child-silent-after-fork"
    "|core-redzone-size|debug-dump|debuginfo-server|default-suppressions|demangle|dsymutil|dump-error"
    "|enable-debuginfod|error-limit|exit-on-first-error|expensive-definedness-checks|extra-debuginfo-path"
    "|fair-sched|free-fill|freelist-big-blocks|freelist-vol|ignore-range-below-sp|ignore-ranges|input-fd"
    "|keep-debuginfo|keep-stacktraces|kernel-variant|launched-with-multi|leak-check-heuristics|log-socket"
    "|main-stacksize|malloc-fill|max-guard-pages|max-stackframe|max-threads|merge-recursive-frames|modify-fds"
    "|num-transtab-sectors|partial-loads-ok|profile-(flags|heap|interval)|progress-interval|px-default"
    "|px-file-backed|read-inline-info|read-var-info|realloc-zero-bytes-frees|redzone-size|require-text-symbol"
    "|resync-filter|run-cxx-freeres|run-libc-freeres|sanity-level|scheduling-quantum|show-below-main"
    "|show-emwarns|show-mismatched-frees|show-realloc-size-zero|sigill-diagnostics|sim-hints|smc-check"
    "|soname-synonyms|stats|sym-offsets|time-stamp|track-fds|track-origins|undef-value-errors"
    "|trace-(cfi|flags|malloc|notabove|notbelow|redir|sched|signals|symtab|symtab-patt|syscalls)"
    "|unw-stack-scan-frames|unw-stack-scan-thresh|valgrind-stacksize|vex-[a-z-]+|vgdb|vgdb-[a-z-]+|wait-for-gdb"
    "|workaround-gcc296-bugs|xml-socket|xml-user-comment|xtree-[a-z-]+"
    "|-d|[a-z-]+:.+"  # The last is an option for another tool, such as --massif:depth.
)
# A quoted part may hold spaces, as in valgrind. A comment runs to the end of its line.
_WORD = re.compile(r"""#.*|(?:[^\s"']|"[^"\n]*"|'[^'\n]*'|["'])+""")
_QUOTED = re.compile(r"""(["'])(.*?)\1""")


def _words(text: str) -> list[str]:
    return [_QUOTED.sub(r"\2", word) for word in _WORD.findall(text) if not word.startswith("#")]


def _file(folder: Path, notes: list[str]) -> Iterator[tuple[str, str]]:
    path = str(folder / ".valgrindrc")
    if not os.path.isfile(path):
        return
    status = os.stat(path)
    if status.st_uid != os.getuid() or status.st_mode & stat.S_IWOTH:
        notes.append(f"{path} was not read, since it is someone else's, or anyone can write it.")
        return
    try:
        yield from ((path, word) for word in _words(read_text(path, max_bytes=1 << 20)))
    except InputError as error:
        notes.append(str(error))


def stored(folder: Path, notes: list[str]) -> Iterator[tuple[str, str]]:
    """Yields each stored option after the name of its source, in valgrind's order. Files left unread go in `notes`."""
    home = Path(os.environ["HOME"]) if os.environ.get("HOME") else None
    if home:
        yield from _file(home, notes)
    yield from (("VALGRIND_OPTS", word) for word in _words(os.environ.get("VALGRIND_OPTS", "")))
    if folder != home:
        yield from _file(folder, notes)
