"""The pytest entry point. If it is asked to collect scenarios, each `.scn` file is one test."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest


class ScenarioItem(pytest.Item):
    def runtest(self) -> None:
        # A new interpreter, since a fork of this one would have none of the threads that its locks wait for.
        command = [sys.executable, "-m", "mpool", "replay", str(self.path)]
        if backend := self.config.getoption("mpool_backend"):
            command.append(f"--backend={backend}")
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
        if result.returncode:
            pytest.fail(result.stdout, pytrace=False)
        if "\nSKIP  " in f"\n{result.stdout}":
            pytest.skip(result.stdout.splitlines()[-2].strip())

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"scenario {self.name}"


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[ScenarioItem]:
        yield ScenarioItem.from_parent(self, name=self.path.stem)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpool")
    group.addoption("--mpool-scenarios", action="store_true", help="collect .scn files, and replay each")
    group.addoption("--mpool-backend", metavar="NAME", help="the real transport that scenarios pin through")
    parser.addini("mpool_scenarios", "collect .scn files, and replay each", type="bool", default=False)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> ScenarioFile | None:
    is_asked = parent.config.getoption("mpool_scenarios") or parent.config.getini("mpool_scenarios")
    if is_asked and file_path.suffix.lower() == ".scn":
        return ScenarioFile.from_parent(parent, path=file_path)
    return None
