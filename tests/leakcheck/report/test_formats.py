"""Each format, on plain records."""

import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leakcheck._analysis.findings import Error, Findings, Leak, Policy, Run, Usage
from leakcheck._command.baseline import Baseline
from leakcheck._ledger.stacks import Frame
from leakcheck._report import github, gitlab, html_page, json_report, junit, sarif, valgrind_xml
from leakcheck._report import text as text_report
from leakcheck._support.input import InputError
from leakcheck._support.procfs import Process
from support import RELEASED, need_program

SAMPLE = RELEASED / "report-v1.json"
HOSTILE = "<script>alert(1)</script>]]>&amp;\"'[bold]\x1b[2J\x00\r\u202e\udc80\uffff é"
SPELLED = "<script>alert(1)</script>]]>&amp;\"'[bold]\\x1b[2J\\x00\\r\\u202e\\udc80\\uffff é"


def findings_with(text):
    process = Process(7, 1, text, 2, (text, text))
    stack = (Frame(text, f"/a/{text}", 3), Frame(text, library=text, address=16, mangled=text))
    return Findings(
        process,
        leaks=(
            Leak("possible", 5, 1, stack, suppressed_by=text, processes=(process,)),
            Leak("reachable", 2048, 2, stack, 0, (text,), (text,), (process,)),
        ),
        errors=(
            Error("invalid-free", text, stack, 3, ((text, stack),), (process,)),
            Error("doubt", text, stack, 1, (), (process,), "", True, 64, 2, (text,)),
        ),
        notes=(text,),
        notices=(text,),
        runs=(Run("id", process, 0, 1.5),),
        usage={process: Usage(3, 1, 4096, 4096, ((0.5, 4096), (1.0, 0)))},
    )


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_the_text_report():
    text = text_report.render(findings_with(f"{HOSTILE}\n==1== forged"))
    assert SPELLED in text
    assert all(line.startswith("==7== ") and line.isprintable() for line in text.splitlines())


@pytest.mark.parametrize("module", [valgrind_xml, junit])
def test_names_stay_text_in_xml(module):
    hostile, plain = (
        ElementTree.fromstring(module.render(findings_with(t)).encode()) for t in (HOSTILE, "a")
    )
    assert [element.tag for element in hostile.iter()] == [element.tag for element in plain.iter()]
    assert SPELLED in "".join(hostile.itertext())


def test_names_stay_text_in_html_and_the_page_loads_nothing():
    hostile, plain = (Page(html_page.render(findings_with(text))) for text in (HOSTILE, "a"))
    assert (hostile.tags, hostile.attributes) == (plain.tags, plain.attributes)
    assert SPELLED in hostile.text
    assert "path" in plain.tags
    assert not {"script", "link", "img"} & set(plain.tags)
    assert not {"src", "href"} & plain.attributes


def test_json_keeps_everything_exactly(tmp_path):
    findings = findings_with(HOSTILE)
    (tmp_path / "a.json").write_text(json_report.render(findings), encoding="ascii")
    assert json_report.load(str(tmp_path / "a.json")) == findings


def test_junit_fails_what_fails_the_gate_and_no_more():
    findings = findings_with("f")
    cases = ElementTree.fromstring(junit.render(findings).encode()).findall("*/testcase[failure]")
    assert [case.get("name") for case in cases] == ["invalid-free at f (f:3)", "still reachable at f (f:3)"]
    passing = findings._replace(errors=(), policy=Policy(error_kinds=frozenset({"definite"})))
    (suite,) = ElementTree.fromstring(junit.render(passing).encode())
    assert (suite.get("tests"), suite.get("failures"), len(suite.findall("testcase"))) == ("1", "0", 1)


@pytest.mark.parametrize("module", [valgrind_xml, junit, html_page])
def test_an_empty_run_renders(module):
    assert "a-program" in module.render(Findings(Process(1, command=("a-program",))))


@pytest.mark.parametrize(("after", "shown"), [((), "c.py"), (("",), "/a/b/c.py"), (("x", "/a/"), "b/c.py")])
def test_fullpath_after(after, shown):
    assert text_report.describe_frame(Frame("f", "/a/b/c.py", 1), after) == f"f ({shown}:1)"


def test_the_stored_report_is_still_read_and_still_written():
    findings = json_report.load(str(SAMPLE))
    assert [(leak.kind, leak.nbytes, leak.stack[0].line) for leak in findings.leaks] == [
        ("reachable", 4096, 12),
        ("definite", 1048576, 31),
    ]
    assert (findings.leaks[1].processes[0].rank, findings.errors[0].count) == (2, 2)

    def contains(new, old):
        if isinstance(old, dict):
            return all(contains(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(contains, new, old)) if isinstance(old, list) else new == old

    assert contains(json.loads(json_report.render(findings)), json.loads(SAMPLE.read_text()))


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@settings(max_examples=200)
@given(st.data(), st.sampled_from([None, True, -1, 0, 99, 1e400, 10**40, "", "x", [], {}, [[]], [0]]))
def test_any_changed_value_gives_a_report_that_renders_or_a_clear_error(tmp_path, data, value):
    report = json.loads(SAMPLE.read_text())
    places = list(_places(report))
    container, key = places[data.draw(st.integers(0, len(places) - 1))]
    container[key] = value
    (tmp_path / "a.json").write_text(json.dumps(report))
    try:
        findings = json_report.load(str(tmp_path / "a.json"))
    except InputError as error:
        assert re.search(r"a\.json: is (not a leakcheck report: |a report of version)", str(error))
    else:
        assert all(
            module.render(findings)
            for module in (text_report, valgrind_xml, junit, html_page, json_report, sarif, gitlab, github)
        )
        assert Baseline(str(tmp_path / "a.json")).compare(findings).ok


@pytest.mark.slow
def test_a_browser_builds_the_page_with_names_as_text(project):
    page = project.write("a.html", html_page.render(findings_with(HOSTILE)))
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        f"--user-data-dir={project.path}/p",
    ]
    built = Page(project.run(need_program("chromium"), *flags, "--dump-dom", page.as_uri()).stdout)
    assert "script" not in built.tags
    assert {"svg", "path", "details"} <= set(built.tags)
    assert SPELLED in built.text
