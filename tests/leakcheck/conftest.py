import os
import sys
import textwrap
from pathlib import Path

import pytest

from support import TESTS, run

HELPERS = Path(__file__).parent / "helpers"
sys.path.insert(0, str(HELPERS))


class Project:
    """A user's folder, in which commands run."""

    def __init__(self, path):
        self.path = path
        self.env = {"PYTHONPATH": os.pathsep.join([str(HELPERS), str(TESTS)]), "LEAKCHECK_OPTS": ""}

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def read(self, name):
        return (self.path / name).read_text()

    def run(self, *command, env=None, **options):
        return run(command, cwd=self.path, env={**self.env, **(env or {})}, **options)

    def leakcheck(self, *arguments, **options):
        return self.run(sys.executable, "-m", "leakcheck", *arguments, **options)

    def gate(self, source, *arguments, **options):
        """Run `source` as program.py under the command."""
        self.write("program.py", source)
        return self.leakcheck(*arguments, "program.py", **options)


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
