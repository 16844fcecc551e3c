"""With valgrind or a sanitizer under the command, each tool gives the verdict that it gives alone."""

import re

import pytest
from watched import Watched, built

from support import need_program, run

pytestmark = pytest.mark.extended

CASES = "unlocked", "locked", "freed"


def ours(watched):
    records = watched.leaks + watched.errors + watched.warnings
    return [(found["kind"], found["nbytes"], len(found["related"])) for found in records]


@pytest.mark.parametrize("case", CASES)
def test_valgrind(case):
    program = built("heap.c"), case
    command = need_program("valgrind"), "--leak-check=full", "--log-fd=1", *program
    verdict = re.compile(r"(?:in use at exit|\w+ lost|still reachable|ERROR SUMMARY): .*")
    alone, both = run(command).stdout, Watched(*command)
    assert verdict.findall(both.output) == verdict.findall(alone) != []
    assert ("definitely lost: 16,384" in alone) == (case != "freed")
    assert ours(both) == ours(Watched(*program))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("how", ["address", "leak", "preloaded"])
def test_a_sanitizer(how, case):
    if how == "preloaded":
        library = run([need_program("cc"), "-print-file-name=liblsan.so"]).stdout.strip()
        command = "env", f"LD_PRELOAD={library}", built("heap.c"), case
    else:
        command = built("heap.c", f"-fsanitize={how}"), case
    verdict = re.compile(r"SUMMARY: \w+Sanitizer.*")
    alone, both = run(command), Watched(*command)
    assert verdict.findall(both.text) == verdict.findall(alone.stderr)
    assert both.report["runs"][0]["status"] == alone.returncode
    assert ours(both) == ours(Watched(built("heap.c"), case))


def test_a_preloaded_leak_sanitizer_has_started_before_the_program_calls_it():
    """git calls one of the sanitizer's functions before its first malloc."""
    library = run([need_program("cc"), "-print-file-name=liblsan.so"]).stdout.strip()
    variables = f"LD_PRELOAD={library}", "LSAN_OPTIONS=detect_leaks=0"
    Watched("env", *variables, need_program("git"), "--version").assert_clean()
