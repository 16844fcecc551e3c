"""The manual's examples run, and its links lead somewhere. test_walkthroughs.py runs its shell sessions."""

import re
import sys
import tomllib
from collections import Counter

import pytest
from manual import blocks

from support import ROOT, run

pytestmark = pytest.mark.extended

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return [block for block in blocks(page) if block.language == "python"]


@pytest.mark.parametrize(
    ("page", "example"),
    [
        pytest.param(page, example, id=f"{page.name}:{number}")
        for page in PAGES
        for number, example in enumerate(examples(page), 1)
    ],
)
def test_example(page, example, tmp_path):
    for module in filter(example.lacks, ["torch", "nixl_cu12"]):
        pytest.skip(f"{module.replace('_', '-')} is not installed")
    for other in examples(page):
        if other.name:
            (tmp_path / other.name).write_text(other.text)
    (tmp_path / "example.py").write_text(example.text)
    result = run([sys.executable, "example.py"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """Each link within the project, as its file and its anchor, which may be empty."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """As GitHub makes them: lower case, no punctuation, hyphens for spaces, and a number on each repeat."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {*counts, *(f"{name}-{repeat}" for name, count in counts.items() for repeat in range(1, count))}


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links_lead_to_a_file_and_to_a_heading_in_it(page):
    assert [
        (target.name, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {target for target, _ in links(PAGES[0])} == set()


def test_the_sites_menu_lists_every_page():
    menu = str(tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"])
    assert [page for page in PAGES if f"'{page.relative_to(ROOT)}'" not in menu] == []


def test_the_own_transport_example():
    assert run([sys.executable, ROOT / "examples/own_transport.py"]).stdout == "1 miss, 99 hits\n"
