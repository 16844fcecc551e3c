"""One self-contained page. It has no script and loads nothing, so a CI system can serve it as it is."""

import html
import os
from collections.abc import Iterator
from itertools import groupby

from leakcheck._analysis.findings import Findings
from leakcheck._ledger.stacks import Frame, call_site
from leakcheck._report.text import LEAK_PHRASES, baseline_lines, printable, record_text, shown_leaks
from leakcheck._support.grouping import grouped
from leakcheck._support.sizes import counted, format_size

_MAX_LINES = 8
_MAX_SITES = 500
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 260, 80, 24, 12, 28
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark;
  --ink: #1d232b; --dim: #5d6773; --rule: #d9dee4; --paper: #fff; --card: #f4f6f8;
  --definite: #c9302c; --indirect: #9457b8; --possible: #b87500; --reachable: #1f77b4; --good: #23803f; }
@media (prefers-color-scheme: dark) { :root {
  --ink: #e3e7ec; --dim: #9aa5b1; --rule: #39414b; --paper: #15191e;
  --card: #1f252c; --definite: #f0706c; --indirect: #c393e0; --possible: #e5ab45; --reachable: #62b0e8;
  --good: #5cc47c; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 60rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere; }
h1 { margin-bottom: 0; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
.failed { color: var(--definite); } .passed { color: var(--good); } .dim { color: var(--dim); }
pre { background: var(--card); padding: .75rem; border-radius: 6px; overflow-x: auto; font-size: 13px; }
.totals { display: grid; grid-template-columns: repeat(auto-fit, minmax(9rem, 1fr)); gap: .75rem; }
.totals div { background: var(--card); padding: .6rem .8rem; border-radius: 6px;
  border-top: 3px solid var(--kind, var(--rule)); }
.totals b { display: block; font-size: 1.3rem; }
.definite { --kind: var(--definite); } .indirect { --kind: var(--indirect); }
.possible { --kind: var(--possible); } .reachable { --kind: var(--reachable); }
details { border-bottom: 1px solid var(--rule); padding: .5rem 0; } summary { cursor: pointer; }
summary .size { float: right; } .bar { display: flex; height: 6px; margin-top: .3rem; }
.bar i { background: var(--kind); min-width: 2px; }
svg { width: 100%; } svg text { fill: var(--dim); font-size: 12px; } svg line { stroke: var(--rule); }
svg path { fill: none; stroke-width: 2; stroke-linejoin: round; }
.legend { list-style: none; padding: 0; margin: 0; columns: 24rem; }
"""
_LINE_COLOURS = ("#2f83c5", "#e07b28", "#2fa05a", "#d1495b", "#9467bd", "#17a5b5", "#a07158", "#d36bb5")


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _totals(findings: Findings) -> Iterator[str]:
    yield '<div class="totals">'
    for row, (nbytes, blocks) in findings.totals().items():
        title = LEAK_PHRASES.get(row, row)
        yield f'<div class="{row}">{title}<b>{format_size(nbytes)}</b>'
        yield f'<span class="dim">{counted(blocks, "block")}</span></div>'
    yield "</div>"


def _chart(findings: Findings) -> Iterator[str]:
    yield "<h2>Pinned bytes over time</h2>"
    sampled = [item for item in findings.usage.items() if item[1].pinned_over_time]
    if not sampled:
        yield '<p class="dim">There are no samples of pinned memory.</p>'
        return
    drawn = sorted(sampled, key=lambda item: -item[1].peak_pinned_bytes)[:_MAX_LINES]
    points = [point for _, usage in drawn for point in usage.pinned_over_time]
    end = max(0.001, *(run.seconds for run in findings.runs), *(seconds for seconds, _ in points))
    highest = max(nbytes for _, nbytes in points)
    step = 1 << (max(highest - 1, 0) // 5).bit_length()
    steps = max((highest + step - 1) // step, 1)

    def x(seconds: float) -> str:
        return f"{_LEFT + seconds / end * (_WIDTH - _LEFT - _RIGHT):.1f}"

    def y(nbytes: float) -> str:
        return f"{_HEIGHT - _BOTTOM - nbytes / (steps * step) * (_HEIGHT - _TOP - _BOTTOM):.1f}"

    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Pinned bytes over time">'
    for level in range(0, steps * step + 1, step):
        yield f'<line x1="{x(0)}" x2="{x(end)}" y1="{y(level)}" y2="{y(level)}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y(level)}" dy="4" text-anchor="end">{format_size(level)}</text>'
    for seconds in (end * fifth / 5 for fifth in range(6)):
        label = f"{seconds:.0f}" if end >= 100 else f"{seconds:.3g}"
        yield f'<text x="{x(seconds)}" y="{_HEIGHT - 8}" text-anchor="middle">{label} s</text>'
    for (_, usage), colour in zip(drawn, _LINE_COLOURS, strict=False):
        moves = "".join(f"H{x(seconds)}V{y(nbytes)}" for seconds, nbytes in usage.pinned_over_time)
        yield f'<path stroke="{colour}" d="M{x(0)} {y(0)}{moves}H{x(end)}"/>'
    yield '</svg><ul class="legend">'
    for (process, usage), colour in zip(drawn, _LINE_COLOURS, strict=False):
        peak = format_size(usage.peak_pinned_bytes)
        yield f'<li><span style="color:{colour}">&#9632;</span> {_text(process)}: peak {peak}</li>'
    yield "</ul>"
    if len(sampled) > len(drawn):
        yield f'<p class="dim">{len(sampled) - len(drawn):,} processes with lower peaks are not drawn.</p>'


def _sites(findings: Findings) -> Iterator[str]:
    sites = grouped(shown_leaks(findings), lambda shown: call_site(shown[1].stack or (Frame("???"),)))
    sizes = {site: sum(leak.nbytes for _, leak in records) for site, records in sites.items()}
    largest = max(sizes.values(), default=0) or 1
    yield "<h2>Leaks by call site</h2>"
    if not sites:
        yield '<p class="dim">There are none to list.</p>'
    for place, site in enumerate(sorted(sites, key=lambda site: -sizes[site])[:_MAX_SITES]):
        records = sites[site][::-1]
        where = f"{os.path.basename(site.file)}:{site.line}" if site.file else site.library
        blocks = sum(leak.blocks for _, leak in records)
        yield f"<details{' open' * (place == 0)}><summary>"
        yield f'<b>{_text(where)}</b> <span class="dim">{_text(site.function)}</span>'
        yield f'<span class="size">{format_size(sizes[site])} in {counted(blocks, "block")}</span><span class="bar">'
        for kind, phrase in LEAK_PHRASES.items():
            if nbytes := sum(leak.nbytes for _, leak in records if leak.kind == kind):
                yield f'<i class="{kind}" title="{phrase}" style="width:{nbytes / largest:.2%}"></i>'
        yield "</span></summary>"
        yield from (f"<pre>{html.escape(record_text(*record, findings))}</pre>" for record in records)
        yield "</details>"
    if len(sites) > _MAX_SITES:
        yield f'<p class="dim">{len(sites) - _MAX_SITES:,} smaller sites are not shown.</p>'


def _page(findings: Findings) -> Iterator[str]:
    verdict = "passed" if findings.ok else "failed"
    command = _text(" ".join(findings.program.command))
    yield '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
    yield f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>Leak check {verdict}: {command}</title><style>{_STYLE}</style></head><body>"
    yield f'<h1>Leak check <span class="{verdict}">{verdict}</span></h1>'
    yield f'<p class="dim"><code>{command}</code></p>'
    yield from _totals(findings)
    for is_warning, errors in groupby(findings.shown_errors, lambda error: error.is_warning):
        yield f"<h2>{'Warnings' if is_warning else 'Errors'}</h2>"
        yield from (f"<pre>{html.escape(record_text('', error, findings))}</pre>" for error in errors)
    yield from _chart(findings)
    yield from _sites(findings)
    if remarks := (*findings.remarks, *baseline_lines(findings)):
        yield "<h2>Notes</h2><ul>"
        yield from (f"<li>{_text(remark)}</li>" for remark in remarks)
        yield "</ul>"
    yield "</body></html>"


def render(findings: Findings) -> str:
    return "\n".join(_page(findings)) + "\n"
