"""The project's own GitHub workflow."""

import sys
from pathlib import Path

from support import ROOT, need_program, run

WORKFLOW = ROOT / ".github/workflows/ci.yml"


def test_actionlint_accepts_it():
    result = run([need_program(str(Path(sys.prefix, "actionlint/bin/actionlint"))), WORKFLOW])
    assert result.returncode == 0, result.stdout


def test_it_runs_the_checks_of_ci_run():
    assert ".ci/run" in map(str.strip, WORKFLOW.read_text().splitlines())
