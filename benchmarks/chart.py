"""Draws docs/performance.svg from the rows of docs/performance.md that compare with UCX."""

import math
import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
WIDTH, LINE, EVEN, DECADE = 820, 26, 520, 150  # Pixels; EVEN is where the ratio is 1.


def text(x, y, words, anchor):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def bar(y, measure, ratio):
    end, is_ahead = EVEN + DECADE * math.log10(float(ratio)), float(ratio) < 1
    shape = f'x="{min(end, EVEN):.0f}" y="{y - 13}" width="{abs(end - EVEN):.0f}" height="17"'
    return [
        text(380, y, measure, "end"),
        f'<rect {shape} fill="{"#2166ac" if is_ahead else "#b2531a"}"/>',
        text(end + (-6 if is_ahead else 6), y, ratio, "end" if is_ahead else "start"),
    ]


if __name__ == "__main__":
    section = (DOCS / "performance.md").read_text().split("\n## ")[1]
    rows = re.findall(r"^\| ([^|]+) \| [^|]+ \| [^|]+ \| ([\d.]+) \|", section, re.M)
    height = LINE * (len(rows) + 3)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"',
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(EVEN - 10, LINE, "mpool is ahead", "end"),
        text(EVEN + 10, LINE, "UCX is ahead", "start"),
        *(
            part
            for line, row in enumerate(rows, 2)
            for part in bar(LINE * line, row[0].replace("`", ""), row[1])
        ),
        f'<path d="M{EVEN} 12V{height - LINE - 8}" stroke="black"/>',
        text(EVEN, height - 14, "mpool's cost over UCX's, on a logarithmic scale", "middle"),
        "</svg>\n",
    ]
    (DOCS / "performance.svg").write_text("\n".join(parts))
