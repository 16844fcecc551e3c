import sys
import textwrap
from typing import NamedTuple
from xml.etree import ElementTree

import pytest

from support import TESTS, compile_c, run


class Case(NamedTuple):
    verdict: str  # passed, failure, error or skipped
    text: str
    report: str


class Command:
    """The `mpool` command, in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, *words, **options):
        return run([sys.executable, "-m", "mpool", *words], cwd=self.folder, **options)

    def write(self, name, text):
        (self.folder / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return name

    def replay(self, *words):
        """The result of each file, by its path without the suffix."""
        result = self("replay", "--junit=results.xml", *words)
        assert "Traceback" not in result.stderr, result.stderr
        cases = {}
        for case in ElementTree.parse(self.folder / "results.xml").iter("testcase"):
            found = next((child for child in case if child.tag != "system-out"), None)
            verdict, text = ("passed", "") if found is None else (found.tag, found.text)
            cases[case.get("file").removesuffix(".scn")] = Case(
                verdict, text, case.findtext("system-out", "")
            )
        return cases


@pytest.fixture
def mpool(tmp_path):
    return Command(tmp_path)


@pytest.fixture(scope="module")
def shared_mpool(tmp_path_factory):
    return Command(tmp_path_factory.mktemp("scenarios"))


@pytest.fixture(scope="session")
def faulty_library(tmp_path_factory):
    output = tmp_path_factory.mktemp("native") / "faulty.so"
    return compile_c(TESTS / "mpool/tools/native/faulty.c", output, "-shared", "-fPIC", "-Wall", "-Werror")
