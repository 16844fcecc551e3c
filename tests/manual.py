"""Reads the fenced blocks of the manual's pages.

A block is a file that the reader saves if the sentence before it ends in "as `NAME`:", or if it is Python and its first
line is a comment such as `# leak.py`.
"""

import importlib.util
import re
from typing import NamedTuple

_BLOCK = re.compile(r"(?:\sas\s+`([\w.]+)`:\n\n)?^```(\w*)\n(?=(?:# (\w+\.py)\n)?)(.*?)^```", re.M | re.S)


class Block(NamedTuple):
    name: str  # Empty unless the block is a file.
    language: str
    text: str

    def lacks(self, module):
        imports_it = re.search(rf"^\s*(import .*\b{module}\b|from {module}\b)", self.text, re.M)
        return bool(imports_it) and not importlib.util.find_spec(module)


def blocks(page):
    return [
        Block(announced or commented * (language == "python"), language, text)
        for announced, language, commented, text in _BLOCK.findall(page.read_text())
    ]
