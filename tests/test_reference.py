"""docs/reference/ is what the source says today, and has every public name and no other."""

import importlib
import inspect
import re
import sys

import pytest

from support import ROOT, run

pytestmark = pytest.mark.extended

FOLDER = ROOT / "docs/reference"
MODULES = ["btl", "leakcheck", "mpool", "mpool.jit", "mpool.prometheus"]


def entries(module):
    """The text under each heading, without its signature and the lines that are not from a docstring."""
    _, *parts = re.split(r"^##+ `(.*)`$", (FOLDER / f"{module}.md").read_text(), flags=re.M)
    generated = re.compile(r"^```py\n.*?^```|^(Attributes:|It derives from) [^\n]*", re.M | re.S)
    return {name: generated.sub("", text).strip() for name, text in zip(parts[::2], parts[1::2], strict=True)}


def is_ours(cls):
    return cls.__module__.partition(".")[0] in MODULES


def test_it_is_current(tmp_path):
    pytest.importorskip("griffe")
    result = run([sys.executable, ROOT / "tools/build_reference.py", tmp_path])
    assert result.returncode == 0, result.stderr
    fresh, committed = (
        {page.name: page.read_text() for page in each.iterdir()} for each in (tmp_path, FOLDER)
    )
    assert fresh == committed, "Run `make docs`, and commit docs/reference."


@pytest.mark.parametrize("name", MODULES)
def test_it_has_every_public_name_that_a_running_program_finds(name):
    """griffe reads the source. This asks the objects, once the kernels have replaced some of their methods."""
    importlib.import_module("mpool").Runtime([]).finalize()
    module, shown = importlib.import_module(name), set(entries(name))
    for cls, listed in re.findall(
        r"^## `(\w+)`$(?:(?!^##).)*?^Attributes: ([^\n]*)", (FOLDER / f"{name}.md").read_text(), re.M | re.S
    ):
        shown |= {f"{cls}.{field}" for field in re.findall(r"\w+", listed)}
    missing = set(module.__all__) - shown
    for cls in filter(inspect.isclass, (getattr(module, each) for each in module.__all__)):
        bases = list(filter(is_ours, cls.__mro__))
        for member in {each for base in bases for each in (*vars(base), *inspect.get_annotations(base))}:
            if not member.startswith("_") and not any(f"{base.__name__}.{member}" in shown for base in bases):
                missing.add(f"{cls.__name__}.{member}")
    assert missing == set()
    assert [each for each in shown if each.split(".")[0] not in module.__all__ or "._" in each] == []


@pytest.mark.parametrize("name", MODULES)
def test_every_entry_has_a_docstring(name):
    assert [heading for heading, text in entries(name).items() if not text] == []
