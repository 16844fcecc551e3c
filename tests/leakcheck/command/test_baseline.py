"""--baseline, with real programs. test_baseline_matching.py has the rules on plain records."""

import json
import re
import shutil

import pytest

from support import RELEASED, TESTS, compile_c

pytestmark = pytest.mark.extended

LEGACY = TESTS / "leakcheck" / "legacy"
LEAKS = """
    import sys, leakcheck
    def pin(address): leakcheck.track(address, 4096, "x")
    for address in range(int(sys.argv[1])): pin(address + 1)
"""


class Checkout:
    """A copy of one of the projects in ../legacy."""

    def __init__(self, project, language):
        self.project, self.is_c, self.flags = project, language == "c", ["-O0"]
        project.path = shutil.copytree(LEGACY / language, project.path / "first")
        self.file = "src/pins.c" if self.is_c else "src/pins.py"

    def move(self):
        self.project.path = self.project.path.rename(self.project.path.with_name("second"))

    def edit(self, pattern, replacement):
        text, count = re.subn(pattern, replacement, self.project.read(self.file), count=1)
        assert count
        self.project.write(self.file, text)

    def line_of(self, text):
        return self.project.read(self.file).partition(text)[0].count("\n") + 1

    def check(self, *options):
        path = self.project.path
        program = compile_c(path / self.file, path / "pins", *self.flags) if self.is_c else self.file
        return self.project.leakcheck("-q", *options, program)


@pytest.mark.parametrize("language", ["c", "python"])
def test_adopting_the_gate_on_old_code(project, language):
    code = Checkout(project, language)
    assert code.check("--json-file=base.json").returncode == 23

    def gate():
        result = code.check("--baseline=base.json", "--json-file=now.json")
        failing = [leak for leak in json.loads(project.read("now.json"))["leaks"] if leak["fails"]]
        lines = [next(frame["line"] for frame in leak["stack"] if frame["file"]) for leak in failing]
        return result.returncode, lines, result.stderr

    code.move()
    code.edit(r"\n\n", "\n" * 5)
    code.flags = ["-O2"]
    assert gate() == (0, [], "")

    # The new leak has the old one's function and size, and takes over its line number.
    code.flags = ["-O0"]
    clean = project.read(code.file)
    added = "mlock(valloc(4096), 4096);" if code.is_c else "runtime.alloc(1 << 12)"
    code.edit(r"ADD HERE.*", rf"\g<0>\n    {added}")
    status, lines, text = gate()
    assert (status, lines) == (23, [code.line_of(added)]), text
    assert " Baseline: new\n" in text

    project.write(code.file, clean)
    code.edit(r"(round < |range\()1", r"\g<1>3")
    status, lines, text = gate()
    assert (status, lines) == (23, [code.line_of("mlock(weights" if code.is_c else "alloc(4096)")]), text
    assert "Baseline: grown: was 4,096 bytes in 1 blocks, now 12,288 bytes in 3 blocks" in text

    project.write(code.file, clean)
    code.edit(r".*FIX ME.*", "")
    status, lines, text = gate()
    assert (status, lines) == (0, [])
    assert "BASELINE SUMMARY: 0 new, 0 grown, 1 known, 0 shrunk, 1 gone (base.json)" in text
    assert re.search(r"Gone: \w+ lost at cache \(pins.\w+:\d+\): was 4,096 bytes in 1 blocks\n", text)

    # That run's report is the tighter baseline.
    shutil.copy(project.path / "now.json", project.path / "base.json")
    assert gate() == (0, [], "")
    project.write(code.file, clean)
    assert gate()[:2] == (23, [code.line_of("FIX ME")])


@pytest.mark.parametrize(("earlier", "later"), [("-O2", "-O0"), ("-O0", "-g0"), ("-g0", "-O2"), ("-s", "-s")])
def test_another_build_passes_and_its_growth_does_not(project, earlier, later):
    code = Checkout(project, "c")
    code.flags = [earlier]
    code.check("--json-file=base.json")
    code.flags = [later]
    result = code.check("--baseline=base.json")
    assert (result.returncode, result.stderr) == (0, "")
    code.edit("round < 1", "round < 1000")
    assert code.check("--baseline=base.json").returncode == 23


def test_a_leak_that_takes_the_place_of_a_fixed_one_is_new(project):
    code = Checkout(project, "c")
    code.check("--json-file=base.json")
    code.edit(r"    cache\(\);", "    mlock(page(), 4096);")
    result = code.check("--baseline=base.json")
    assert (result.returncode, "1 new, 0 grown, 1 known, 0 shrunk, 1 gone" in result.stderr) == (23, True)


def test_a_merge_compares_the_sum_of_its_runs(project):
    project.write("job.py", LEAKS)

    def job(folder, *counts):
        for count in counts:
            project.leakcheck(f"--report-dir={folder}", "job.py", count)

    job("first", 2, 2)
    project.leakcheck("--merge", "--json-file=base.json", "first")
    project.write("pyproject.toml", '[tool.leakcheck]\nbaseline = "base.json"')
    job("same", 1, 3)
    assert project.leakcheck("--merge", "same").returncode == 0
    assert project.leakcheck("--merge", "--baseline=", "same").returncode == 23
    assert project.leakcheck("--merge", "--expect-reports=3", "same").returncode == 23
    job("more", 3, 3)  # Each of these passes by itself.
    result = project.leakcheck("--merge", "more")
    assert (result.returncode, "was 16,384 bytes in 4 blocks, now 24,576" in result.stderr) == (23, True)

    project.path /= "same"  # The name in pyproject.toml is relative to that file.
    assert project.leakcheck("--merge", ".").returncode == 0


def test_each_processs_file_has_the_verdict_on_the_whole_run(project):
    source = """
        import os, sys, leakcheck
        for _ in range(int(sys.argv[1])):
            if not os.fork():
                leakcheck.track(1, 4096, "x"); os._exit(0)
            os.wait()
    """
    project.write("job.py", source)
    project.leakcheck("--json-file=base.json", "job.py", 1)
    assert project.leakcheck("--baseline=base.json", "--log-file=logs/%p", "job.py", 2).returncode == 23
    logs = [path.read_text() for path in (project.path / "logs").iterdir()]
    assert sorted(("Baseline: grown" in log, "Gone" in log) for log in logs) == [
        (False, False),
        (True, False),
        (True, False),
    ]


def test_a_released_report_is_a_baseline(project):
    source = """
        import sys, leakcheck
        def send(address): leakcheck.track(address, 1 << 18, "x")
        for address in range(int(sys.argv[1])): send(address + 1)
    """
    project.write("train.py", source)
    option = f"--baseline={RELEASED / 'report-v1.json'}"
    result = project.leakcheck(option, "train.py", 3)
    assert result.returncode == 0
    assert "was 1,048,576 bytes in 4 blocks, now 786,432 bytes in 3 blocks" in result.stderr
    assert "Gone: invalid-free at step (train.py:35): was 2 times" in result.stderr
    assert project.leakcheck(option, "train.py", 5).returncode == 23


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot be read: No such file"),
        ("", "is not a leakcheck report: Expecting value"),
        ("{\n x\n Memcheck:Leak\n fun:f\n}", "is not a leakcheck report: Expecting property name"),
        ('{"version": "2.1.0", "runs": []}', 'is not a leakcheck report: it has no "format"'),
        (
            '{"format": "leakcheck-report", "version": 1}',
            "is not a leakcheck report: Object missing required field `processes`",
        ),
        ('{"format": "leakcheck-report", "version": 2}', "is a report of version 2"),
    ],
)
def test_a_baseline_that_is_no_report_stops_the_command_before_the_program_runs(project, text, cause):
    if text is not None:
        project.write("base.json", text)
    result = project.gate("print('it ran')", "--baseline=base.json")
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert f"base.json: {cause}" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_baseline_saved_on_windows(project, encoding):
    project.write("job.py", LEAKS)
    project.leakcheck("--json-file=base.json", "job.py", 1)
    (project.path / "base.json").write_text(project.read("base.json"), encoding, newline="\r\n")
    assert project.leakcheck("--baseline=base.json", "job.py", 1).returncode == 0
