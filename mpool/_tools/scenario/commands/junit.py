"""JUnit XML: a test case for each scenario."""

import os
from collections import Counter
from xml.etree.ElementTree import Element, SubElement

from leakcheck._spi import document, printable, render
from mpool._tools.scenario.run.runner import Result

_TAGS = {"FAIL": "failure", "ERROR": "error", "SKIP": "skipped"}


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def render_junit(results: list[Result]) -> str:
    verdicts = Counter(result.outcome.verdict for result in results)
    totals = {
        "tests": str(len(results)),
        "failures": str(verdicts["FAIL"]),
        "errors": str(verdicts["ERROR"]),
        "time": f"{sum(result.seconds for result in results):.3f}",
    }
    root = Element("testsuites", totals)
    suite = SubElement(root, "testsuite", totals, name="mpool replay", skipped=str(verdicts["SKIP"]))
    for result in results:
        outcome = result.outcome
        folder, name = os.path.split(printable(result.file.title))
        case = SubElement(
            suite, "testcase", classname=folder.strip("./").replace("/", ".") or "scenarios", name=name
        )
        case.attrib.update(file=printable(result.file.path), time=f"{result.seconds:.3f}")
        if outcome.line:
            case.set("line", str(outcome.line))
        if tag := _TAGS.get(outcome.verdict):
            headline = printable(outcome.message.partition("\n")[0])
            SubElement(case, tag, message=headline).text = _lines(result.explanation())
        if outcome.reports:
            SubElement(case, "system-out").text = "".join(map(render, outcome.reports))
    return document(root)
