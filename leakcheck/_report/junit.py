"""JUnit XML: a failed test case for each finding that fails the gate, or one that passes.

A warning that does not fail the gate is a case that passes, with the warning as its output.
"""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement

from leakcheck._analysis.findings import Error, Findings, Leak
from leakcheck._report import text
from leakcheck._report.elements import document
from leakcheck._report.repository import Repository
from leakcheck._report.text import printable


def _add_detail(case: Element, headline: str, found: Leak | Error, findings: Findings) -> None:
    if findings.policy.fails(found):
        detail = SubElement(case, "failure", type=printable(found.kind), message=printable(headline))
    else:
        detail = SubElement(case, "system-out")
    detail.text = text.record_text(headline, found, findings)


def render(findings: Findings) -> str:
    cases: list[tuple[str, Leak | Error]] = [
        (text.error_headline(error), error) for error in findings.shown_errors
    ]
    cases += [
        (headline, leak) for headline, leak in text.shown_leaks(findings) if findings.policy.fails(leak)
    ]
    totals = {
        "tests": str(len(cases) or 1),
        "failures": str(sum(findings.policy.fails(found) for _, found in cases)),
        "errors": "0",
        "time": f"{sum(run.seconds for run in findings.runs):.3f}",
    }
    root = Element("testsuites", totals)
    title = printable(f"leakcheck {' '.join(findings.program.command)}")
    suite = SubElement(root, "testsuite", totals, name=title, hostname=printable(findings.program.host))
    names: Counter[str] = Counter()
    repository = Repository()
    for headline, found in cases:
        names[name := text.finding_name(found)] += 1
        numbered = f"{name} #{names[name]}" if names[name] > 1 else name
        case = SubElement(suite, "testcase", classname="leakcheck", name=numbered)
        if frame := repository.place_of(found):
            case.attrib.update(file=printable(frame.file), line=str(frame.line))
        _add_detail(case, headline, found, findings)
    if not cases:
        SubElement(suite, "testcase", classname="leakcheck", name="no leaks or errors")
    SubElement(suite, "system-out").text = "\n".join(
        map(printable, (*findings.remarks, *text.baseline_lines(findings)))
    )
    return document(root)
