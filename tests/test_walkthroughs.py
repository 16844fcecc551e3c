"""Follows a guide as a reader would: saves its files, types its commands, and compares what they print."""

import re

import pytest
from manual import blocks

from support import ROOT, need_program, run

pytestmark = pytest.mark.extended

GUIDES = [
    str(page.relative_to(ROOT))
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```console" in page.read_text()
]
# Process ids, addresses, times, and the folder of a system library.
VARIES = re.compile(r"(?<===)\d+(?===)|0x[0-9a-fA-F]+|\d+\.\d+ ?s\b|(?<=\(in )/\S*/")
END_OF_BLOCK = "-- end of block --"


def plain(text):
    return "".join(f"{line.rstrip()}\n" for line in VARIES.sub("#", text).splitlines())


def pattern_of(session):
    """A line of three dots stands for any number of lines."""
    printed = [line for line in plain(session).splitlines(keepends=True) if not line.startswith("$ ")]
    return "".join(r"(?:.*\n)*" if line == "...\n" else re.escape(line) for line in printed)


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guides_commands_print_what_it_shows(guide, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script, sessions, unusable, left_out = ["exec 2>&1"], [], [], 0
    for block in blocks(ROOT / guide):
        if block.name:
            script.append(f"cat > {block.name} <<'END_OF_FILE'\n{block.text}END_OF_FILE")
            unusable += [block.name] * block.lacks("torch")
        elif block.language == "console":
            commands = re.findall(r"^\$ (.*)", block.text, re.M)
            if any(name in command for name in unusable for command in commands):
                left_out += 1
                continue
            if any(command.startswith("cc ") for command in commands):
                need_program("cc")
            script += [*commands, f"echo '{END_OF_BLOCK}'"]
            sessions.append(block.text)
    assert sessions or left_out

    result = run(["bash", "-c", "\n".join(script)], cwd=tmp_path, timeout=300)
    outputs = result.stdout.split(f"{END_OF_BLOCK}\n")[:-1]
    for session, output in zip(sessions, outputs, strict=True):
        assert re.fullmatch(pattern_of(session), plain(output)), f"{session}\nprinted:\n{output}"
    if left_out:
        pytest.skip(f"torch is not installed, and {left_out} of the page's sessions need it")
