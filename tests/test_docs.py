"""The manual's examples run and print what it shows, and its links lead somewhere.

An example whose first line is a comment such as `# send.py` is saved under that name, so that the other examples and
the shell sessions of its page can use it.
"""

import importlib.util
import re
import sys
from collections import Counter

import pytest

from support import ROOT, run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The sessions on other pages show programs that the manual does not spell out.
PAGES_WITH_WHOLE_SESSIONS = [ROOT / "README.md", ROOT / "docs/use-in-a-transport.md"]


def fenced(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def each_fenced(pages, language):
    return [
        pytest.param(page, text, id=f"{page.name}:{number}")
        for page in pages
        for number, text in enumerate(fenced(page, language), 1)
    ]


def save_named_examples(page, folder):
    named = {match[1]: code for code in fenced(page, "python") if (match := re.match(r"# (\w+\.py)\n", code))}
    for name, code in named.items():
        (folder / name).write_text(code)
    return named


def skip_without_torch(code):
    if re.search(r"^\s*(import .*\btorch\b|from torch\b)", code, re.M) and not importlib.util.find_spec(
        "torch"
    ):
        pytest.skip("torch is not installed")


@pytest.mark.parametrize(("page", "code"), each_fenced(PAGES, "python"))
def test_example(page, code, tmp_path):
    skip_without_torch(code)
    save_named_examples(page, tmp_path)
    (tmp_path / "example.py").write_text(code)
    result = run([sys.executable, "example.py"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def without_process_ids(text):
    return [re.sub(r"^==\d+==", "==PID==", line).rstrip() for line in text.splitlines()]


@pytest.mark.parametrize(("page", "session"), each_fenced(PAGES_WITH_WHOLE_SESSIONS, "console"))
def test_a_session_prints_the_lines_that_it_shows(page, session, tmp_path):
    for name, code in save_named_examples(page, tmp_path).items():
        if name in session:
            skip_without_torch(code)
    lines = without_process_ids(session)
    commands = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
    shown = [line for line in lines if not line.startswith("$ ") and line != "..."]
    result = run(["sh", "-c", "\n".join(["exec 2>&1", *commands])], cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert [line for line in without_process_ids(result.stdout) if line in shown] == shown, result.stdout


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


@pytest.mark.parametrize("page", [*PAGES, *ROOT.glob("CONTRIBUTING.md")], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_to_a_heading_in_it(page):
    assert [
        (target.name, anchor)
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) - {target for target, _ in links(PAGES[0])} == set()


def test_the_own_transport_example():
    assert run([sys.executable, ROOT / "examples/own_transport.py"]).stdout == "1 miss, 99 hits\n"


def test_the_nixl_example():
    if not importlib.util.find_spec("nixl_cu12"):
        pytest.skip("nixl-cu12 is not installed")
    result = run([sys.executable, ROOT / "examples/nixl_transport.py"])
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "arrived: True; 1 miss, 7 hits"), (
        result.stderr
    )
