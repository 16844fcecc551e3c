"""JUnit XML: a failed test case for each finding that fails the gate, or one that passes."""

from collections import Counter
from xml.etree.ElementTree import Element, SubElement

from leakcheck._analysis.findings import Error, Findings, Leak
from leakcheck._ledger.stacks import call_site
from leakcheck._report.elements import document
from leakcheck._report.text import LEAK_PHRASES, describe_frame, printable, record_text, shown_leaks


def _name(found: Leak | Error) -> str:
    """Names a test case without its sizes, so that a CI system can follow one leak from build to build."""
    what = LEAK_PHRASES[found.kind] if isinstance(found, Leak) else found.kind
    return printable(f"{what} at {describe_frame(call_site(found.stack))}" if found.stack else what)


def _add_case(suite: Element, name: str, headline: str, found: Leak | Error, findings: Findings) -> None:
    case = SubElement(suite, "testcase", classname="leakcheck", name=name)
    if found.stack and (frame := call_site(found.stack)).file:
        case.attrib.update(file=printable(frame.file), line=str(frame.line))
    failure = SubElement(case, "failure", type=printable(found.kind), message=printable(headline))
    failure.text = record_text(headline, found, findings)


def render(findings: Findings) -> str:
    failures: list[tuple[str, Leak | Error]] = [(error.message, error) for error in findings.failing_errors]
    failures += [(headline, leak) for headline, leak in shown_leaks(findings) if findings.policy.fails(leak)]
    totals = {
        "tests": str(len(failures) or 1),
        "failures": str(len(failures)),
        "errors": "0",
        "time": f"{sum(run.seconds for run in findings.runs):.3f}",
    }
    root = Element("testsuites", totals)
    title = printable(f"leakcheck {' '.join(findings.program.command)}")
    suite = SubElement(root, "testsuite", totals, name=title, hostname=printable(findings.program.host))
    names: Counter[str] = Counter()
    for headline, found in failures:
        names[name := _name(found)] += 1
        _add_case(suite, f"{name} #{names[name]}" if names[name] > 1 else name, headline, found, findings)
    if not failures:
        SubElement(suite, "testcase", classname="leakcheck", name="no leaks or errors")
    SubElement(suite, "system-out").text = "\n".join(map(printable, findings.notes + findings.warnings))
    return document(root)
