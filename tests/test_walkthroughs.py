"""Follows a guide as a reader would: saves its files, types its commands, and compares what they print."""

import re

import pytest

from support import ROOT, need_program, run

BLOCK = re.compile(r"(?:\sas\s+`(?P<name>[\w.]+)`:\n\n)?^```(?P<kind>\w*)\n(?P<text>.*?)^```", re.M | re.S)
# Process ids, addresses, times, and the folder of a system library.
VARIES = re.compile(r"(?<===)\d+(?===)|0x[0-9a-fA-F]+|\d+\.\d+ ?s\b|(?<=\(in )/\S*/")
END_OF_BLOCK = "-- end of block --"


def plain(text):
    return "".join(f"{line.rstrip()}\n" for line in VARIES.sub("#", text).splitlines())


def pattern_of(session):
    """A line of three dots stands for any number of lines."""
    printed = [line for line in plain(session).splitlines(keepends=True) if not line.startswith("$ ")]
    return "".join(r"(?:.*\n)*" if line == "...\n" else re.escape(line) for line in printed)


@pytest.mark.parametrize("guide", ["add-to-ci.md", "reproduce-a-bug.md"])
def test_a_guides_commands_print_what_it_shows(guide, tmp_path):
    need_program("cc")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    script, sessions = ["exec 2>&1"], []
    for block in BLOCK.finditer((ROOT / "docs" / guide).read_text()):
        if block["name"]:
            script.append(f"cat > {block['name']} <<'END_OF_FILE'\n{block['text']}END_OF_FILE")
        elif block["kind"] == "console":
            script += [*re.findall(r"^\$ (.*)", block["text"], re.M), f"echo '{END_OF_BLOCK}'"]
            sessions.append(block["text"])
    assert sessions

    result = run(["bash", "-c", "\n".join(script)], cwd=tmp_path, timeout=300)
    outputs = result.stdout.split(f"{END_OF_BLOCK}\n")[:-1]
    for session, output in zip(sessions, outputs, strict=True):
        assert re.fullmatch(pattern_of(session), plain(output)), f"{session}\nprinted:\n{output}"
