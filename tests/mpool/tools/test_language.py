"""Reading scenarios as people type them, and saying what is wrong with those that are malformed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakcheck._support.input import InputError
from mpool._tools.scenario.parse import names, source
from mpool._tools.scenario.parse.language import FORMS, OPTIONS
from mpool._tools.scenario.parse.lint import Outline
from mpool._tools.scenario.parse.parser import parse, unparse
from mpool._tools.scenario.parse.source import Mistake, lines_of
from support import ROOT, TESTS

SAMPLE = (TESTS / "mpool/tools/samples/every-step.scn").read_text()


def meaning(lines):
    def of(step):
        return step.name, step.arguments, step.options, list(map(of, step.body))

    return list(map(of, parse(lines)))


def mistake_in(text):
    with pytest.raises(Mistake) as caught:
        Outline(parse(text.split("\n")))
    return caught.value.line, str(caught.value)


@pytest.mark.parametrize(
    "size", ["4096", "4k", "4K", "4 KiB", "4kib", "4 kB", "0x1000", "0X1000", "4_096", "4,096"]
)
def test_sizes(size):
    assert meaning([f"alloc a {size}"])[0][1][1] == 4096


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        ("ALLOC a 1k POOL=x:0", "alloc a 1024 pool=x:0"),
        ("\talloc\ta\t1k\t# why", "alloc a 1k"),
        ("alloc a 1k#why", "alloc a 1k"),
        ("alloc\u00a0a 1k pool = x:0", "alloc a 1k pool=x:0"),
        ("Close_Module a:b:1", "close-module a:b:1"),
        ("Expect Leak DEFINITE 1 MiB Blocks=1", "expect leak definite 1MiB blocks=1"),
        ("transport t devices = a:1, b:0", "transport t devices=a:1,b:0"),
        ("register h m + 4 KiB 4 KiB", "register h m+4096 4096"),
        ("register h1 m 4k", "register h1 m 4096"),
        ("register h m+4k*i", "register h m+i*4096"),
        ("fail t:0 REGISTER enomem", "fail t:0 register 12"),
        ("expect stat hits >= 3", "expect stat hits >=3"),
        ("expect calls register, close", "expect calls register close"),
        ("expect report \u201ca # b\u201d", 'expect report "a # b"'),
        ("hints name=hca*  regions = 6", 'hints name="hca*" regions=6'),
        ("transport t backend=URING", "transport t backend=uring"),
        ("transport t backend=None", "transport t backend=none"),
        ("sleep 20 ms", "sleep 0.02s"),
    ],
)
def test_other_spellings_mean_the_same(typed, plain):
    assert meaning([typed]) == meaning([plain]) != []


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_however_it_was_saved(tmp_path, newline, encoding):
    path = tmp_path / "s.scn"
    path.write_text(f"init # caf\u00e9\n{SAMPLE}".rstrip(), encoding, newline=newline)
    assert meaning(lines_of(str(path))) == meaning(["init", *SAMPLE.split("\n")])


def test_steps_read_back_as_they_are_written():
    for text in [SAMPLE, *(path.read_text() for path in (ROOT / "scenarios").rglob("*.scn"))]:
        lines = text.split("\n")
        assert meaning(line for step in parse(lines) for line in unparse(step)) == meaning(lines)


@pytest.mark.parametrize(
    ("text", "line", "says"),
    [
        ("init\naloc a 1k", 2, "unknown step 'aloc'. Did you mean 'alloc'?"),
        ("require cuda\ntransport t backend=urng", 2, "unknown backend 'urng'. Did you mean 'uring'?"),
        ("transport t backend=rdma", 1, "unknown backend 'rdma'. Write one of: none, auto, uring"),
        ("require cuda\nexpect stat hit 1", 2, "unknown statistic 'hit'. Did you mean 'hits'?"),
        ("signal closed\nexpect signals clsoed 0", 2, "the event 'clsoed'. Did you mean 'closed'?"),
        ("init\nexpect signals closed 0", 2, "no step signals the event 'closed'"),
        ("wait redy\nsignal ready", 1, "the event 'redy'. Did you mean 'ready'?"),
        ("transport openib\nunload opnib", 2, "unknown transport 'opnib'. Did you mean 'openib'?"),
        ("close-module sim:1:1\ntrim", 1, "unknown pool 'sim:1'. Did you mean 'sim:0'?"),
        ("alloc a", 1, "SIZE is missing. Write `alloc NAME SIZE`"),
        ("alloc a 1k 2k", 1, "'2k' is one word too many"),
        ("alloc a 1x", 1, "'1x' is not a size; write one such as"),
        ("alloc a 1,5MiB", 1, "is not a size"),
        ("alloc a -1", 1, "is not a size"),
        ("alloc 1k a", 1, "'1k' is not a name"),
        ("alloc a 1k pol=x", 1, "no option 'pol'. Did you mean 'pool'?"),
        ("alloc a 1k alignment=8 alignment=8", 1, "given twice"),
        ("alloc buffer 1k\nfree bufer", 2, "unknown variable 'bufer'. Did you mean 'buffer'?"),
        ("alloc a 1k\nfree A", 2, "Did you mean 'a'?"),
        ("alloc a 1k\nrelease a", 2, "'a' is a block. Did you mean `free a`?"),
        ("alloc a[i] 1k", 1, "Put the step inside `repeat N as i`"),
        ("transport t devices=hca0:1\nfail t:hca register EIO", 2, "Did you mean 't:hca0'?"),
        ("transport t devices=hca0:1\nfail t register EIO", 2, "unknown pool 't'"),
        ("fail sim:0 register ENOMEMM", 1, "Did you mean 'enomem'?"),
        ("transport t devices=hca0", 1, "is not DEVICE:PORTS"),
        ("transport t alignment=3", 1, "alignment must be a power of two"),
        ("transport t\ntransport t", 2, "already"),
        ("alloc a 1k\ntransport t", 2, "Move it up"),
        ("set max_byte 1k", 1, "Did you mean 'max_bytes'?"),
        ("set cache always", 1, "cache must be auto, owner, held, manual or off"),
        ("init\nset cache off\nalloc a 1k", 2, "after the runtime has started"),
        ("init\nhints regions=1", 2, "after the runtime has started"),
        ("hints capabilities=transfer", 1, "Did you mean 'transfers'?"),
        ("map m 4k pool=sim:1", 1, "unknown pool 'sim:1'"),
        ("alloc a 1k\ninit", 2, "running since line 1"),
        ("finalize runtime=other", 1, "unknown runtime 'other'"),
        ("expect hit", 1, "there is none"),
        ("init\nexpect hit", 2, "right after a `register`"),
        ("init\nexpect error invalid-fre", 2, "Did you mean 'invalid-free'?"),
        ("expect leak definitely 1k", 1, "Did you mean 'definite'?"),
        ("expect", 1, "expect what?"),
        ('expect report "lost', 1, "not closed"),
        ("init\nrepeat 2\ninit", 2, "never closed. Add `end`"),
        ("repeat 2 as\nend", 1, "COUNTER is missing"),
        ("end", 1, "closes no block"),
        ("interrupt", 1, "Put it in a `during` block"),
        ("exit\ninit", 2, "only `expect` can follow"),
        ("# nothing", 1, "no step"),
        ("a\0b", 1, "not text"),
        ("#" + "x" * 5000, 1, "limit of 4,096 characters"),
        ("repeat 10000001\nend", 1, "limit of 10,000,000"),
        ("repeat 10000000\nrepeat 11\ntrim\nend\nend", 3, "limit of 100,000,000 steps"),
        ("repeat 1\n" * 9, 9, "limit of 8"),
        ("thread 65\nend", 1, "limit of 64"),
        ("alloc a 17TiB", 1, "limit of 16 TiB"),
        ("sleep 31s", 1, "limit of 30 s"),
        ("transport t devices=a:256", 1, "limit of 255"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gives_its_line_its_cause_and_a_suggestion(text, line, says):
    found_line, message = mistake_in(text)
    assert found_line == line
    assert says in message


def test_an_endless_block_is_refused_without_reading_it_all():
    def endless():
        yield "repeat 2"
        while True:
            yield "trim"

    with pytest.raises(Mistake, match="limit of 100,000 steps"):
        list(parse(endless()))


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.scn", "wb") as file:
        file.truncate(source.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        next(lines_of(file.name))
    with pytest.raises(InputError, match="not a regular file"):
        next(lines_of("/dev/zero"))


def test_only_so_many_ended_variables_are_remembered(monkeypatch):
    monkeypatch.setattr(names, "MAX_ENDED", 3)
    steps = ["alloc kept 1k", *(f"alloc a{n} 1k\nfree a{n}" for n in range(5)), "free a2\nfree kept\nfree a0"]
    assert mistake_in("\n".join(steps))[0] == 14


_LINES = SAMPLE.split("\n")
_SCRAPS = [
    *"\"'#=+-*[]:,.<>^| \t0",
    "9" * 30,
    "9" * 4000,
    "\u0663",
    "\u00b2",
    "as",
    "end",
    "none",
    "1e9",
    "0x",
]
_WORDS = st.sampled_from(sorted({*SAMPLE.split(), *FORMS, *(f"{option}=" for option in OPTIONS), *_SCRAPS}))
_SCRAP = _WORDS | st.sampled_from(_SCRAPS) | st.text(max_size=4)
_EDIT = st.tuples(st.integers(0, len(_LINES) - 1), st.integers(0, 80), st.integers(0, 20), _SCRAP)


def reads_or_says_why(lines):
    try:
        assert Outline(parse(lines)).steps > 0
    except Mistake as mistake:
        assert 1 <= mistake.line <= max(len(lines), 1)
        assert 10 < len(str(mistake)) < 1000


@settings(max_examples=300)
@given(st.lists(_EDIT, min_size=1, max_size=3))
def test_any_edit_of_a_file_reads_or_gives_a_clear_error(edits):
    lines = list(_LINES)
    for line, column, removed, scrap in edits:
        column %= len(lines[line]) + 1
        lines[line] = lines[line][:column] + scrap + lines[line][column + removed :]
    reads_or_says_why(lines)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(FORMS)), st.lists(st.tuples(st.sampled_from(["", " ", " "]), _SCRAP), max_size=5)
)
def test_any_words_after_a_keyword_read_or_give_a_clear_error(name, scraps):
    reads_or_says_why(["map m 4k", "alloc a 1k", f"{name} " + "".join(map("".join, scraps))])


@settings(max_examples=100)
@given(data=st.binary(max_size=60), mark=st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"init\n"]))
def test_any_bytes_read_or_give_a_clear_error(tmp_path, data, mark):
    (tmp_path / "s.scn").write_bytes(mark + data)
    reads_or_says_why(list(lines_of(str(tmp_path / "s.scn"))))
