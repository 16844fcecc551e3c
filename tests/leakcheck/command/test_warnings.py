"""A warning is shown everywhere, and fails only where that was asked for."""

import json
from xml.etree import ElementTree

import pytest
from handmade import Writer

import leakcheck
from leakcheck._analysis.findings import Leak
from leakcheck._command import suppressions
from leakcheck._ledger.layout import FREED_BLOCK, VIEWED
from leakcheck._ledger.stacks import Frame

WARNS = """
    from leakcheck._analysis.leak_kinds import VIEWED, Verdict
    from leakcheck._api.process_ledger import current
    site = current().named_site("f", "a.py", 7)
    current().publish_verdicts([Verdict(VIEWED, 4096, 1, site, 0, "", [holder]) for holder in "ab"])
"""


def test_a_warning_is_in_every_format_and_passes(project):
    result = project.gate(WARNS, "-q", "--json-file=j", "--junit-file=u", "--html-file=h", "--xml-file=x")
    assert result.returncode == 0
    for text in (result.stderr, *map(project.read, "uhx")):
        for part in ("Warning: A view outlives", "8,192 bytes in 2 blocks", "Held by: b", "a.py"):
            assert part in text
    report = json.loads(project.read("j"))
    (warning,) = report["warning_records"]
    assert (report["ok"], report["errors"], warning["fails"], warning["count"]) == (True, [], False, 2)
    assert ElementTree.fromstring(project.read("u").encode()).get("failures") == "0"
    assert project.leakcheck("--merge", "j").returncode == 0
    assert project.leakcheck("--merge", "--fail-on-warnings=yes", "j").returncode == 23


def test_a_warning_fails_on_request_unless_suppressed(project):
    result = project.gate(WARNS, "--fail-on-warnings=yes", "--gen-suppressions=all")
    assert (result.returncode, "ERROR SUMMARY: 2 errors from 1" in result.stderr) == (23, True)
    project.write("s", "\n".join(line for line in result.stderr.splitlines() if not line.startswith("==")))
    result = project.gate(WARNS, "-q", "--fail-on-warnings=yes", "--suppressions=s")
    assert (result.returncode, result.stderr) == (0, "")


def test_check_fails_on_a_warning_only_on_request():
    writer = Writer()
    with leakcheck.check():
        writer.make(100, state=FREED_BLOCK | VIEWED)
    with pytest.raises(leakcheck.LeakError, match="caused 1 warning") as raised:  # noqa: SIM117
        with leakcheck.check(fail_on_warnings=True):
            writer.make(200, state=FREED_BLOCK | VIEWED)
    assert [warning.nbytes for warning in raised.value.report.warnings] == [200]
    report = writer.finalize()
    assert (report.ok, report.errors, len(report.warnings)) == (True, [], 2)


@pytest.mark.parametrize("name", ["_ZN2io3pinEi", "io::pin(int)"])
def test_a_stored_entry_for_possible_matches_a_definite_leak_only_if_it_is_native(name):
    (entry,) = suppressions.parse(f"{{\nx\nMemcheck:Leak\nmatch-leak-kinds: possible\nfun:{name}\n}}", "s")
    frame = Frame("io::pin(int)", mangled="_ZN2io3pinEi")
    assert entry.matches(Leak("definite", 1, 1, (frame._replace(library="/a.out"),)))
    assert not entry.matches(Leak("definite", 1, 1, (frame,)))
