"""Builds the manual as a site in build/manual/site, and fails on a broken link or anchor.

The pages are copied with the repository's layout, so a link that works on a git host works in the site. A source file
that a page links to becomes a page too, since a browser would otherwise download it.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build/manual"
LINK_TO_SOURCE = re.compile(r"\]\(([^):#]+\.(?:py|c|h|json|yml))\)")
LEFT_OUT_OF_SEARCH = "---\nsearch:\n  exclude: true\n---\n"


def write(name: Path, text: str) -> None:
    path = BUILD / "pages" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def copy_page(page: Path) -> None:
    text = page.read_text()
    for link in LINK_TO_SOURCE.findall(text):
        source = (page.parent / link).resolve()
        if source.is_file():  # Otherwise the link leads to no page, which the build reports.
            name = source.relative_to(ROOT)
            listing = f"````{source.suffix[1:]}\n{source.read_text()}\n````\n"
            write(Path(f"{name}.md"), f"{LEFT_OUT_OF_SEARCH}# `{name}`\n\n{listing}")
    write(page.relative_to(ROOT), LINK_TO_SOURCE.sub(r"](\1.md)", text))


def main() -> int:
    shutil.rmtree(BUILD, ignore_errors=True)
    shutil.copytree(ROOT / "docs", BUILD / "pages/docs")
    shutil.copy(ROOT / "zensical.toml", BUILD)
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"):
        copy_page(page)
    return subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=BUILD).returncode


if __name__ == "__main__":
    sys.exit(main())
