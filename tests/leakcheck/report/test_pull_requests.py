"""SARIF, GitLab's Code Quality, GitHub's annotations and JUnit: where they point, and what their readers require."""

import json
import re
import shutil
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from sarif_pydantic import Sarif

from leakcheck._analysis.findings import Error, Findings, Leak, Policy
from leakcheck._ledger.stacks import Frame
from leakcheck._report import github, gitlab, sarif
from leakcheck._report.repository import Repository
from leakcheck._support.procfs import Process
from support import TESTS, need_program

EVERY_FORMAT = "--sarif-file=a.sarif", "--gitlab-file=gl.json", "--junit-file=a.xml", "--annotate=github"
PIN = "import leakcheck\n\n\ndef pin(address):\n    leakcheck.track(address, 4096, 'x')\n"


def commands(log):
    """Reads a job's log by the rules of GitHub's runner, as (command, properties, message)."""
    for line in re.split(r"[\r\n]", log):
        if match := re.match(r"\s*::(\S+?)(?: (.*?))?::(.*)", line):
            pairs = (pair.split("=", 1) for pair in (match[2] or "").split(",") if pair)
            yield match[1], {key: unquote(value) for key, value in pairs}, unquote(match[3])
        elif match := re.search(r"##\[(.*?)\](.*)", line):
            yield match[1], {}, match[2]


def places(project, result):
    """Returns the files and lines that the findings point at, on which all four formats must agree."""
    (run,) = Sarif.model_validate_json(project.read("a.sarif")).runs
    spots = [each.locations[0].physical_location for each in run.results]
    found = sorted((unquote(spot.artifact_location.uri), spot.region.start_line) for spot in spots)
    issues = [issue["location"] for issue in json.loads(project.read("gl.json"))]
    assert sorted((each["path"], each["lines"]["begin"]) for each in issues) == found
    marks = [properties for name, properties, _ in commands(result.stdout) if name != "notice"]
    assert sorted((mark["file"], int(mark["line"])) for mark in marks) == found
    cases = ElementTree.parse(project.path / "a.xml").findall("*/testcase[@file]")
    assert sorted((case.get("file"), int(case.get("line"))) for case in cases) == found
    return found


def fingerprints(project):
    results = json.loads(project.read("a.sarif"))["runs"][0]["results"]
    found = [issue["fingerprint"] for issue in json.loads(project.read("gl.json"))]
    assert [each["fingerprints"]["leakcheck/v2"] for each in results] == found
    return sorted(found)


def test_a_c_program_keeps_its_fingerprints_when_its_lines_and_checkout_move(project):
    seen = []
    for folder, blank_lines in (("first", 0), ("second", 7)):
        project.path = shutil.copytree(
            TESTS / "leakcheck/legacy/c", project.path.parent / f"{project.path.name}-{folder}"
        )
        source = project.path / "src/pins.c"
        source.write_text("\n" * blank_lines + source.read_text())
        project.run(need_program("git"), "init")
        (project.path / "build").mkdir()
        project.path /= "build"  # As CTest and meson run a test.
        project.run("cc", "-g", "../src/pins.c")
        result = project.leakcheck(*EVERY_FORMAT, "./a.out")
        assert places(project, result) == [("src/pins.c", 9 + blank_lines), ("src/pins.c", 14 + blank_lines)]
        seen.append(fingerprints(project))
        project.path = project.path.parent
    assert seen[0] == seen[1]
    assert len(set(seen[0])) == 2


@pytest.mark.parametrize("folder", ["../elsewhere", ".venv/lib/python3.11/site-packages", "ignored"])
def test_the_place_is_the_innermost_frame_that_is_the_repositorys_own(project, folder):
    project.path /= "checkout"
    project.write(".gitignore", "ignored/")
    project.run(need_program("git"), "init")
    project.write(f"{folder}/vendor/util.py", PIN)
    project.write("util.py", "# This one only shares a name.\n" * 9)
    project.write("app/job.py", "from vendor.util import pin\npin(1)\npin(2)")
    result = project.leakcheck(*EVERY_FORMAT, "app/job.py", env={"PYTHONPATH": folder})
    assert places(project, result) == [("app/job.py", 2), ("app/job.py", 3)]
    assert len(set(fingerprints(project))) == 2


def test_the_projects_installed_package_is_traced_to_its_source(project):
    project.write("src/ours/util.py", PIN)
    project.write("env/site-packages/ours/util.py", PIN)
    result = project.gate(
        "from ours.util import pin\npin(1)", *EVERY_FORMAT, env={"PYTHONPATH": "env/site-packages"}
    )
    assert places(project, result) == [("src/ours/util.py", 5)]


def test_a_merge_in_another_checkout_points_into_that_one(project):
    project.path /= "first"
    project.write("app/job.py", f"{PIN}pin(1)")
    project.leakcheck("--report-dir=reports", "app/job.py")
    project.path = project.path.rename(project.path.with_name("second"))
    assert places(project, project.leakcheck(*EVERY_FORMAT, "--merge", "reports")) == [("app/job.py", 5)]


def test_with_a_baseline_only_what_changed_is_shown(project):
    project.gate(f"{PIN}def old(): pin(1)\ndef fixed(): pin(2)\nold(); fixed()", "--json-file=base.json")
    source = f"{PIN}def old(): pin(1)\nold()\nleakcheck.track(3, 1, 'y')\nprint('unfinished line', end='')"
    result = project.gate(source, "--baseline=base.json", *EVERY_FORMAT)
    assert places(project, result) == [("program.py", 8)]
    assert json.loads(project.read("a.sarif"))["runs"][0]["results"][0]["baselineState"] == "new"
    (_, _, error), (name, _, notice) = commands(result.stdout)
    assert ("Baseline: new" in error, name, "Gone: " in notice) == (True, "notice", True)


def test_a_clean_run_prints_no_annotation_and_writes_empty_reports(project):
    result = project.gate(f"{PIN}pin(1); leakcheck.untrack(1)", "-q", *EVERY_FORMAT)
    assert (result.returncode, result.stdout, result.stderr, places(project, result)) == (0, "", "", [])


def test_a_file_name_cannot_start_a_workflow_command(project):
    name = "a\n::stop-commands::x\r::error::y ##[add-mask]z.py"
    project.write(name, f"import leakcheck\nleakcheck.track(1, 1, {name!r})")
    result = project.leakcheck("--gen-suppressions=all", *EVERY_FORMAT, name)
    assert [command for command, *_ in commands(result.stderr + result.stdout)] == ["error"]
    project.write("a.supp", re.search(r"^\{.*^\}", result.stderr, re.M | re.S)[0])
    assert project.leakcheck("--suppressions=a.supp", name).returncode == 0


def test_the_users_own_markers_may_be_commands(project):
    result = project.gate(f"{PIN}pin(1)", "--error-markers=##[group],##[endgroup]")
    assert [command for command, *_ in commands(result.stderr)] == ["group", "endgroup"]


def test_an_odd_file_name_arrives_whole(project):
    name = "é 100%0A, line=9::#?.py"
    project.write(name, f"{PIN}pin(1)")
    assert places(project, project.leakcheck(*EVERY_FORMAT, name)) == [(name, 5)]


def test_a_program_may_remove_the_current_folder(project, tmp_path):
    project.write("program.py", f"{PIN}pin(1)\nimport os; os.rmdir(os.getcwd())")
    project.path /= "gone"
    project.path.mkdir()
    files = f"--json-file={tmp_path}/a.json", f"--sarif-file={tmp_path}/a.sarif"
    assert project.leakcheck(*files, tmp_path / "program.py").returncode == 23


def test_a_header_of_the_system_is_not_ours(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.write("mman.h", "\n")
    project.write("main.c", "int main(void) { return 0; }")
    stack = Frame("f", "/usr/include/sys/mman.h", 1, "main"), Frame("g", "./main.c", 1, "/lib/libc.so.6")
    assert Repository().frames((*stack, Frame("main", "/built/here/main.c", 1, "main"))) == (
        Frame("main", "main.c", 1, "main"),
    )


@pytest.fixture
def every_sort(project, monkeypatch):
    monkeypatch.chdir(project.path)
    ours = (Frame("f{0}", str(project.write("a.py", "x = 1\n")), 1),)
    leaks = (
        Leak("reachable", 1, 1, ours, holders=("d[k](x)",)),
        Leak("definite", 9, 1, (Frame("???", library="/b"),)),
    )
    errors = (
        Error("doubt", "Doubtful", ours, is_warning=True),
        Error("invalid-free", "Invalid free", (Frame("g", "/other/b.py", 3),), related=(("Made at", ours),)),
        Error("missing-report", "No stack"),
    )
    return Findings(
        Process(1, command=("/bin/job",)), leaks, errors, policy=Policy(error_kinds=frozenset({"definite"}))
    )


def test_sarif_has_what_github_requires(every_sort):
    """The list is that of "SARIF support for code scanning", which also forbids empty strings."""
    text = sarif.render(every_sort)
    assert len(Sarif.model_validate_json(text).runs[0].results) == 5
    log = json.loads(text)
    (run,) = log["runs"]
    assert (log["version"], "sarif-2.1.0" in log["$schema"], run["tool"]["driver"]["name"]) == (
        "2.1.0",
        True,
        "leakcheck",
    )
    rules = {rule["id"]: rule for rule in run["tool"]["driver"]["rules"]}
    for result in run["results"]:
        texts = (
            rules[result["ruleId"]][name]["text"] for name in ("shortDescription", "fullDescription", "help")
        )
        assert all(0 < len(text) <= 1024 for text in texts)
        assert result["message"]["text"] and "partialFingerprints" not in result  # The upload adds its own.
        (location,) = result["locations"]
        region = location["physicalLocation"]["region"]
        assert all(region[name] >= 1 for name in ("startLine", "startColumn", "endLine", "endColumn"))
    assert [
        (result["level"], result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"])
        for result in run["results"]
    ] == [("error", "a.py"), ("error", "job"), ("error", "job"), ("warning", "a.py"), ("note", "a.py")]
    last = run["results"][-1]
    assert last["locations"][0]["physicalLocation"]["region"]["endColumn"] == len("x = 1") + 1
    assert "f{{0}} (a.py:1)\n Held by: d\\[k\\](x)" in last["message"]["text"]


def test_code_quality_has_what_gitlab_requires(every_sort):
    """The list is that of "Code Quality report format"."""
    issues = json.loads(gitlab.render(every_sort))
    for issue in issues:
        texts = issue["description"], issue["check_name"], issue["fingerprint"], issue["location"]["path"]
        assert all(isinstance(text, str) and text and not text.startswith(("/", "./")) for text in texts)
        assert issue["location"]["lines"]["begin"] == 1
    assert [issue["severity"] for issue in issues] == ["critical"] * 3 + ["minor"] * 2
    assert len({issue["fingerprint"] for issue in issues}) == 5


def test_only_what_fails_the_gate_is_an_error_annotation(every_sort):
    marks = [(name, properties.get("file")) for name, properties, _ in commands(github.render(every_sort))]
    assert marks == [
        ("error", "a.py"),
        ("error", None),
        ("error", None),
        ("warning", "a.py"),
        ("warning", "a.py"),
    ]
