import os
import subprocess
import sys
from pathlib import Path

import pytest
from sources import PROGRAMS

from leakcheck._spi import CodeCache, source_digest, source_files


class Builder:
    def __init__(self, *folders):
        self.builds = 0
        self.warnings = []
        self._cache = CodeCache("code.bin", map(str, folders), self._build)

    def _build(self):
        self.builds += 1
        return b"code" * 100

    def contents(self):
        return self._cache.contents(self.warnings.append)

    def path(self):
        return self._cache.path()


SPOILERS = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "changed": lambda path: path.write_bytes(b"x" + path.read_bytes()[1:]),
    "writable by others": lambda path: path.chmod(0o666),
    "a pipe": lambda path: (path.unlink(), os.mkfifo(path, 0o600)),
}


@pytest.mark.parametrize("use", [Builder.contents, Builder.path])
@pytest.mark.parametrize("how", SPOILERS)
def test_a_spoiled_file_is_built_again_once(tmp_path, use, how):
    builder = Builder(tmp_path / "cache")
    first = use(builder)
    assert (use(builder), builder.builds) == (first, 1)
    SPOILERS[how](tmp_path / "cache" / "code.bin")
    assert (use(builder), use(builder), builder.builds) == (first, first, 2)
    assert sorted(os.listdir(tmp_path / "cache")) == ["code.bin", "lock"]


def test_code_that_cannot_be_kept_is_still_returned_with_a_warning(tmp_path):
    (tmp_path / "code.bin").mkdir()
    for folder, warning in (("/proc/none", "no cache folder is writable"), (tmp_path, "cannot keep")):
        builder = Builder(folder)
        assert builder.contents() == b"code" * 100
        assert [text.startswith(warning) for text in builder.warnings] == [True]
        assert builder.path() is None


def test_a_path_is_never_in_a_folder_that_others_can_write(tmp_path):
    builder = Builder(tmp_path / "first", "/proc/none", tmp_path / "last")
    Path(builder.path()).parent.chmod(0o777)
    assert builder.path() == str(tmp_path / "last" / "code.bin")


@pytest.mark.parametrize("use", ["contents", "path"])
def test_of_eight_ranks_one_builds(tmp_path, use):
    command = [
        "timeout",
        "60",
        sys.executable,
        PROGRAMS / "slow_build.py",
        tmp_path / "c",
        use,
    ]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(8)]
    assert b"".join(rank.communicate()[0] for rank in ranks) == b"built\n"
    assert {rank.returncode for rank in ranks} == {0}


def test_the_digest_follows_sources_at_any_depth_and_nothing_else(tmp_path):
    def digest_after_writing(name, text, recipe=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return source_digest(recipe, source_files(str(tmp_path), ".c"))

    first = digest_after_writing("a/b/deep.c", "1")
    assert digest_after_writing("a/notes.txt", "1") == digest_after_writing("__pycache__/x.c", "1") == first
    assert digest_after_writing("a/b/deep.c", "1", recipe="-O3") != first
    assert digest_after_writing("a/b/deep.c", "2") != first
