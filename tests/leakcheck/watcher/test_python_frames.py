"""The watcher's knowledge of CPython's structures, against each interpreter that is at hand."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from sources import program
from watched import Watched, built

from support import ROOT, run

SOURCE = (ROOT / "leakcheck/_watcher/c/ledger/cpython.c").read_text()


def other_interpreters():
    found = [shutil.which(f"python3.{minor}") for minor in range(11, 16)]
    found += Path.home().glob(".pyenv/versions/3.1[1-5].*[0-9]/bin/python")
    return [str(path) for path in found if path and "shims" not in str(path)]


each_python = pytest.mark.parametrize(
    "python",
    [
        pytest.param(sys.executable, id="this"),
        *(pytest.param(path, marks=pytest.mark.slow) for path in other_interpreters()),
    ],
)


def watchers_numbers(minor_version):
    declaration, rows = re.search(
        r"struct python_layout \{(.*?)\} python_layouts\[\] = (.*?);", SOURCE, re.S
    ).groups()
    fields = re.findall(r"(\w+)[,;]", re.sub(r"/\*.*?\*/", "", declaration))
    (row,) = re.findall(rf"\{{({minor_version},.*?)\}}", rows)
    return dict(re.findall(r"\b([A-Z_]+) = (\d+)", SOURCE)) | dict(zip(fields, row.split(", "), strict=True))


@each_python
def test_the_offsets_are_those_of_the_interpreters_own_headers(python):
    include = run([python, "-c", "import sysconfig; print(sysconfig.get_path('include'))"]).stdout.strip()
    printed = dict(map(str.split, run([built("python_layout.c", f"-I{include}")]).stdout.splitlines()))
    ours = watchers_numbers(printed["minor_version"])
    assert {"REFERENCE_TAGS": ours["REFERENCE_TAGS"]} | printed == ours  # Older versions have no tags.


@each_python
def test_python_frames_follow_the_native_ones(project, python):
    script = project.write('环境 "😀".py', program("locks_a_page.py"))
    watched = Watched(python, script)
    assert [(frame["function"], frame["file"], frame["line"]) for frame in watched.leaks[0]["stack"]] == [
        ("mlock", "", 0),
        ("Über.pin", str(script), 13),
        ("pin_all", str(script), 17),
        ("<module>", str(script), 20),
    ]
    assert watched.report["notes"] == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("-DVERSION=0x036300F0", "-DCODE_BYTES=208"), "does not know this version or build"),
        (("-DVERSION=0x030E00F0", "-DCODE_BYTES=216"), "does not know this version or build"),
        (("-DVERSION=0x030E00F0", "-DCODE_BYTES=208", "-DFREE_THREADED"), "free-threaded"),
    ],
)
def test_an_unknown_interpreter_is_watched_without_its_frames_and_the_report_says_so(flags, cause):
    watched = Watched(built("odd_python.c", "-rdynamic", *flags))
    assert (watched.status, [leak["nbytes"] for leak in watched.leaks]) == (23, [64]), watched.text
    (note,) = watched.report["notes"]
    assert "no Python frames" in note and cause in note


@pytest.mark.parametrize("way", ["free", "munmap"])
def test_an_exiting_interpreter_frees_no_frame_that_is_being_read(way):
    Watched(built("exiting_python.c", "-rdynamic"), way).assert_clean(made=1)
