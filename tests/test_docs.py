"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import re
import sys

import pytest

from support import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}:{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLES[name])
    result = run([sys.executable, "example.py"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()) for page in PAGES}
    assert [
        (page.name, link) for page in PAGES for link in links[page] if not (page.parent / link).exists()
    ] == []
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links[PAGES[0]])


def test_the_own_transport_example():
    assert run([sys.executable, ROOT / "examples/own_transport.py"]).stdout == "1 miss, 99 hits\n"


def test_the_nixl_example():
    if not importlib.util.find_spec("nixl_cu12"):
        pytest.skip("nixl-cu12 is not installed")
    result = run([sys.executable, ROOT / "examples/nixl_transport.py"])
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "arrived: True; 1 miss, 7 hits"), (
        result.stderr
    )
