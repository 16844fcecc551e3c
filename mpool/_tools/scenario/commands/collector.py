"""pytest's view of scenarios: each `.scn` file is one test, replayed by the `mpool` command."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from mpool._tools.scenario.run.files import SUFFIX


class ScenarioFailed(Exception):
    pass


class ScenarioItem(pytest.Item):
    def runtest(self) -> None:
        # A new interpreter, since a fork of this one would have none of the threads that its locks wait for.
        backend = self.config.getoption("mpool_backend")
        command = [
            sys.executable,
            "-m",
            "mpool",
            "replay",
            *[f"--backend={backend}"] * bool(backend),
            str(self.path),
        ]
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
        if result.returncode:
            raise ScenarioFailed(result.stdout)
        if "\nSKIP  " in f"\n{result.stdout}":
            pytest.skip(result.stdout.splitlines()[-2].strip())

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        if isinstance(excinfo.value, ScenarioFailed):
            return str(excinfo.value)
        return super().repr_failure(excinfo, style)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"scenario {self.name}"


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[ScenarioItem]:
        yield ScenarioItem.from_parent(self, name=self.path.stem)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> ScenarioFile | None:
    return ScenarioFile.from_parent(parent, path=file_path) if file_path.suffix.lower() == SUFFIX else None
