"""Runs the commands of docs/add-to-ci.md, and of the example workflows, as they are written there."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from watched import LOOPBACK

from support import ROOT, TESTS, need_program, run

pytestmark = pytest.mark.extended

LEGACY = TESTS / "leakcheck" / "legacy"
WORKFLOWS = ROOT / "examples" / "ci"
SECTIONS = re.split(r"^#+ ", (ROOT / "docs/add-to-ci.md").read_text(), flags=re.M)
SCRIPTS = {
    section.partition("\n")[0]: match[1]
    for section in SECTIONS
    if (match := re.search(r"^```sh\n(.*?)^```", section, re.M | re.S))
}
ACCEPT, GATE = SCRIPTS.pop("5. Record a baseline"), SCRIPTS.pop("6. Gate each build")
# The program that each recipe needs, the file with the old leak, and the leak's line.
RECIPES = {
    "CTest": ("ctest", "src/pins.c", 9),
    "meson": ("meson", "src/pins.c", 9),
    "automake": ("autoreconf", "src/pins.c", 9),
    "pytest": ("sh", "test_pins.py", 7),
    "MPI": ("mpirun", "src/job.c", 8),
}


def check_out(project, folder, file):
    source = LEGACY / ("python" if file.endswith(".py") else "c")
    project.path = shutil.copytree(source, folder)
    if file.endswith(".py"):
        (folder / "check_pins.py").rename(folder / file)
    project.run(need_program("git"), "init")


def shell(project, script):
    return project.run("bash", "-ec", script, env=LOOPBACK | {"GITHUB_WORKSPACE": ""}, timeout=300)


def triple(project, file):
    project.write(file, re.sub(r"(round < |range\()1", r"\g<1>3", project.read(file)))


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_recipe_accepts_old_leaks_and_fails_when_one_grows(project, tmp_path, name):
    program, file, line = RECIPES[name]
    need_program(program)
    check_out(project, tmp_path / "checkout", file)
    result = shell(project, SCRIPTS[name] + ACCEPT + GATE)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"0 new, 0 grown, [12] known", result.stderr)

    shutil.rmtree(project.path / "leak-reports")
    triple(project, file)
    result = shell(project, f"{SCRIPTS[name]}{GATE.strip()} --annotate=github")
    assert result.returncode == 23, result.stdout + result.stderr
    assert re.findall(r"^::error file=(.*?),line=(\d+)", result.stdout, re.M) == [(file, str(line))]


def github_commands(workflow):
    steps = workflow["jobs"]["leakcheck"]["steps"]
    inputs = [step["with"]["sarif_file"] for step in steps if "sarif_file" in step.get("with", ())]
    return [step["run"] for step in steps if "run" in step and not step["run"].startswith("pip")], inputs


def gitlab_commands(workflow):
    return workflow["leak-gate"]["script"], workflow["leak-gate"]["artifacts"]["reports"].values()


@pytest.mark.parametrize(("name", "read"), [("github.yml", github_commands), ("gitlab.yml", gitlab_commands)])
def test_a_workflows_commands_write_the_files_that_it_uploads(project, tmp_path, name, read):
    need_program("meson")
    commands, uploads = read(YAML(typ="safe").load(WORKFLOWS / name))
    check_out(project, tmp_path / "a developer's", "src/pins.c")
    shell(project, "cc -g src/pins.c; leakcheck --json-file=../leaks.json ./a.out")
    check_out(project, tmp_path / "the runner", "src/pins.c")
    shutil.copy(tmp_path / "leaks.json", project.path)
    triple(project, "src/pins.c")
    result = shell(project, "\n".join(commands))
    assert (result.returncode, "0 new, 1 grown, 1 known" in result.stderr) == (23, True), result.stderr
    assert {'"src/pins.c"' in project.read(file) for file in uploads} == {True}


def test_the_github_workflow_runs_the_ctest_recipe_and_shows_a_failed_tests_output():
    commands, _ = github_commands(YAML(typ="safe").load(WORKFLOWS / "github.yml"))
    assert SCRIPTS["CTest"] in commands
    assert "--output-on-failure" in SCRIPTS["CTest"]


def test_actionlint_accepts_the_github_workflow():
    result = run([need_program(str(Path(sys.prefix, "actionlint/bin/actionlint"))), WORKFLOWS / "github.yml"])
    assert result.returncode == 0, result.stdout


def test_gitlabs_schema_accepts_the_gitlab_workflow():
    result = run(["check-jsonschema", "--builtin-schema", "vendor.gitlab-ci", WORKFLOWS / "gitlab.yml"])
    assert result.returncode == 0, result.stdout
