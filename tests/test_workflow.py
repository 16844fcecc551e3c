"""The project's own GitHub workflows."""

import sys
from pathlib import Path

from support import ROOT, need_program, run

WORKFLOW = ROOT / ".github/workflows/ci.yml"


def test_actionlint_accepts_them():
    actionlint = need_program(str(Path(sys.prefix, "actionlint/bin/actionlint")))
    result = run([actionlint, *WORKFLOW.parent.glob("*.yml")])
    assert result.returncode == 0, result.stdout


def test_it_runs_the_checks_of_ci_run():
    assert ".ci/run" in map(str.strip, WORKFLOW.read_text().splitlines())
