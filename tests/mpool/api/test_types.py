"""A type checker catches misspelt names."""

import re
import sys

import pytest

from btl._core import traits
from support import ROOT, TESTS, run

pytestmark = pytest.mark.extended


def test_mypy_objects_to_each_mistake_and_to_nothing_else():
    source = TESTS / "mpool/programs/mistyped.py"
    result = run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", source], cwd=ROOT, timeout=300
    )
    marked = {number for number, line in enumerate(source.read_text().splitlines(), 1) if "  # " in line}
    assert set(map(int, re.findall(r"mistyped.py:(\d+): error", result.stdout))) == marked, result.stdout


def test_the_types_name_every_trait():
    assert list(traits.Traits.__annotations__) == [*traits.TRAITS, *traits._OTHER_TRAITS]
