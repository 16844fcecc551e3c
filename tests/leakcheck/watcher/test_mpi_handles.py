"""MPI's handles, requests and buffers in flight, on each family of libraries and from each language."""

import json
import re
import sys
from collections import Counter
from xml.etree import ElementTree

import pytest
from sources import PROGRAMS
from watched import (
    LOOPBACK,
    SHARED,
    SOURCES,
    Watched,
    built,
    line,
    mpi4py_launcher_and_environment,
    mpi_flags,
    mpi_launcher_and_program,
    mpi_program,
    place,
)

from support import ROOT, need_program, run

pytestmark = pytest.mark.extended

KINDS = ["communicator", "group", "datatype", "operation", "info", "error", "file", "request", "message"]


def flavours(*quick, slow=()):
    marked = [pytest.param(name, marks=pytest.mark.slow) for name in slow]
    return pytest.mark.parametrize("flavour", [*quick, *marked])


each_flavour = flavours("mpich", slow=["openmpi", "openmpi5", "abi", "mpich4"])


def job(flavour, source, *arguments, ranks=1, options=(), **more):
    launcher, program = mpi_launcher_and_program(flavour, source)
    return Watched(*options, launcher, "-n", str(ranks), program, *arguments, **more)


def found(records):
    """An unrolled loop has a record for each of its calls, so those of one line are added up."""
    counts = Counter()
    for each in records:
        counts[each["kind"], place(each["stack"])] += each["count"]
    return sorted((*key, count) for key, count in counts.items())


def assert_one_of_each(watched, source, ranks=1):
    assert (watched.status, watched.leaks, watched.errors) == (0, [], []), watched.text
    counts = {kind: ranks * (3 if kind == "datatype" else 1) for kind in KINDS}
    expected = sorted(("handle-leak", line(source, kind), counts[kind]) for kind in KINDS)
    assert found(watched.warnings) == expected, watched.text
    assert all(place(each["stack"]) == line(source, each["message"].split()[1]) for each in watched.warnings)


def assert_two_misuses(watched, source, ranks=1):
    assert (watched.status, watched.warnings) == (23, []), watched.text
    assert found(watched.errors) == [
        ("active-at-finalize", line(source, "forgotten"), ranks),
        ("freed-in-flight", line(source, "freed"), ranks),
    ], watched.text


@flavours("mpich", "openmpi", "abi", slow=["openmpi5", "mpich4"])
def test_each_kind_of_handle_is_a_warning_at_its_line_and_its_twin_is_silent(flavour):
    leaking = job(flavour, "handles.c", "leak", ranks=2)
    assert_one_of_each(leaking, "handles.c", ranks=2)
    assert "Warning: 6 MPI datatypes were never freed" in leaking.text
    job(flavour, "handles.c", "correct", ranks=2, options=["--require-activity=yes"]).assert_clean(made=0)


@flavours("mpich4", slow=["openmpi", "openmpi5"])
@pytest.mark.parametrize("bindings", ["mpi", pytest.param("mpi_f08", marks=pytest.mark.slow)])
def test_fortran(tmp_path, flavour, bindings):
    flags = ["-g", f"-DBINDINGS={bindings}", *["-DTYPED"] * (bindings == "mpi_f08")]
    compiler, env = mpi_program(flavour, "mpif90"), {"OMPI_FC": need_program("gfortran")}
    result = run([compiler, *flags, SOURCES / "handles.F90", "-o", tmp_path / "job"], env=env)
    assert result.returncode == 0, result.stderr
    command = mpi_launcher_and_program(flavour, "handles.c")[0], "-n", "2", tmp_path / "job"
    assert_one_of_each(Watched(*command, "leak"), "handles.F90", ranks=2)
    assert_two_misuses(Watched(*command, "wrong"), "handles.F90", ranks=2)
    Watched(*command, "correct").assert_clean()


@flavours("openmpi", slow=["mpich", "openmpi5"])
def test_mpi4py(flavour):
    launcher, env = mpi4py_launcher_and_environment(flavour)
    script = PROGRAMS / "mpi_handles.py"
    command = launcher, "-n", "1", sys.executable, script
    assert_one_of_each(Watched(*command, "leak", env=env), script)
    assert_two_misuses(Watched(*command, "wrong", env=env), script)
    Watched(*command, "correct", env=env).assert_clean()


@each_flavour
def test_what_a_query_returns_must_be_freed_too(flavour):
    expected = [("handle-leak", line("handles.c", mark), 1) for mark in ("shared", "contents")]
    assert found(job(flavour, "handles.c", "queries").warnings) == expected


@each_flavour
@pytest.mark.parametrize(
    ("case", "mark", "earlier"),
    [("twice", "twice", ["freed", "made"]), ("late", "late", ["made"]), ("request", "again", ["posted"])],
)
def test_a_second_or_late_free_is_one_error(flavour, case, mark, earlier):
    watched = job(flavour, "handles.c", case)
    assert watched.status != 0 and watched.warnings == [], watched.text
    assert found(watched.errors) == [("invalid-release", line("handles.c", mark), 1)], watched.text
    related = [place(each["stack"]) for each in watched.errors[0]["related"]]
    assert related == [line("handles.c", name) for name in earlier]


def test_an_info_object_may_be_freed_after_finalize():
    job("mpich", "handles.c", "info").assert_clean()


@flavours("mpich", "openmpi", slow=["abi", "openmpi5", "mpich4"])
def test_each_misuse_of_a_request_is_one_error_and_legal_uses_are_silent(flavour):
    watched = job(flavour, "requests.c", "wrong")
    losses = ["small", "large", "moved", "unmapped", "returned", "persistent", "bottom"]
    assert (watched.status, watched.leaks, watched.warnings) == (23, [], []), watched.text
    assert found(watched.errors) == [
        ("active-at-finalize", line("requests.c", "post"), 3),
        ("active-at-finalize", line("requests.c", "forgotten"), 1),
        *(("freed-in-flight", line("requests.c", mark), 1) for mark in losses),
    ], watched.text
    (repeated,) = (error for error in watched.errors if error["count"] == 3)
    assert place(repeated["stack"][2:]) == line("requests.c", "caller")
    assert place(repeated["related"][0]["stack"]) == line("requests.c", "finalized")
    job(flavour, "requests.c", "correct", ranks=2).assert_clean()


@flavours(slow=["mpich"])
@pytest.mark.parametrize("allocator", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_a_buffer_is_watched_under_other_allocators(flavour, allocator):
    watched = job(flavour, "requests.c", "wrong", env={"LD_PRELOAD": allocator})
    assert Counter(error["kind"] for error in watched.errors)["freed-in-flight"] == 7, watched.text


@each_flavour
def test_a_collectives_buffer_counts_only_in_the_ranks_that_use_it(flavour):
    watched = job(flavour, "requests.c", "collectives", ranks=2)
    lines = enumerate((SOURCES / "requests.c").read_text().splitlines(), 1)
    expected = {number: int(text[-1]) for number, text in lines if re.search("@[12]$", text)}
    assert {error["stack"][2]["line"]: error["count"] for error in watched.errors} == expected, watched.text


@each_flavour
def test_a_flush_or_an_unlock_lets_a_one_sided_requests_buffer_go(flavour):
    watched = job(flavour, "requests.c", "one-sided", ranks=2)
    assert found(watched.errors) == [("freed-in-flight", line("requests.c", "unflushed"), 2)], watched.text


@flavours("mpich", slow=["openmpi", "openmpi5", "abi"])  # MPICH 4.0 hangs in this program, even unwatched.
def test_a_buffer_is_watched_while_another_thread_waits_for_it(flavour):
    watched = job(flavour, "requests.c", "waiting")
    assert found(watched.errors) == [("freed-in-flight", line("requests.c", "meanwhile"), 1)], watched.text


@each_flavour
def test_threads_that_reuse_each_others_handles_and_memory_get_no_report(flavour):
    job(flavour, "requests.c", "threads", "20000").assert_clean()


@pytest.mark.parametrize("count", [200_000, pytest.param(10_000_000, marks=pytest.mark.slow)])
def test_memory_follows_what_is_outstanding(count):
    watched = job("mpich", "requests.c", "growth", str(count))
    watched.assert_clean()
    assert int(watched.output) < 1024  # In KiB.


@pytest.mark.parametrize(("name", "own"), [("libpetsc.so.3.24", 0), ("libsolver.so", 1)])
def test_a_known_librarys_handles_are_its_own_and_a_profiling_layer_doubles_nothing(name, own):
    layer = built("mpi_layer.c", *SHARED, *mpi_flags("mpich"), name=name)
    program = built("handles.c", str(layer), *mpi_flags("mpich"))
    launcher = mpi_launcher_and_program("mpich", "handles.c")[0]
    watched = Watched(launcher, "-n", "1", program, "correct")
    assert (watched.status, len(watched.warnings)) == (0, own), watched.text
    assert ("Libraries kept 1 MPI handle" in watched.text) != own
    assert len(Watched(launcher, "-n", "1", program, "twice").errors) == 1


def gate(project, count, *options):
    launcher, program = mpi_launcher_and_program("mpich", "handles.c")
    return project.leakcheck(*options, launcher, "-n", "1", program, "many", str(count), env=LOOPBACK)


def test_every_format_counts_handles_and_a_merge_applies_its_own_option(project):
    formats = ("json", "junit", "html", "sarif", "gitlab", "xml")
    options = [f"--{name}-file=report.{name}" for name in formats]
    result = gate(project, 5, "--handles=fail", "--annotate=github", *options)
    headline = "5 MPI datatypes were never freed"
    assert (result.returncode, f"== {headline}\n" in result.stderr) == (23, True), result.stderr
    assert "::error " in result.stdout and headline in result.stdout
    assert all(headline in project.read(f"report.{name}") for name in formats[1:])
    assert ElementTree.fromstring(project.read("report.junit")).get("failures") == "1"
    assert json.loads(project.read("report.sarif"))["runs"][0]["results"][0]["properties"]["handles"] == 5
    assert json.loads(project.read("report.json"))["totals"]["definite"] == {"nbytes": 0, "blocks": 0}
    for choice, status, shown in ("no", 0, ""), ("warn", 0, f"Warning: {headline}"), ("fail", 23, headline):
        merged = project.leakcheck("-q", "--merge", "report.json", f"--handles={choice}")
        assert (merged.returncode, merged.stderr.partition("\n")[0].partition(" ")[2]) == (status, shown)


def test_a_baseline_accepts_handles_until_they_grow_and_a_suppression_hides_them(project):
    first = gate(project, 5, "--write-baseline=leaks.json", "--gen-suppressions=all", "--json-file=5.json")
    project.write("known.supp", re.search(r"^{.*^}", first.stderr, re.M | re.S)[0])
    assert "Leakcheck:Leak" in project.read("known.supp")
    grown = gate(project, 6, "--handles=fail", "--baseline=leaks.json", "--json-file=6.json")
    assert (grown.returncode, "was 5 handles, now 6 handles" in grown.stderr) == (23, True), grown.stderr
    for words in (
        ["5.json", "--baseline=leaks.json", "--write-baseline=again.json"],
        ["6.json", "--suppressions=known.supp"],
        ["6.json", "--baseline=leaks.json", "--handles=no"],
    ):
        result = project.leakcheck("-q", "--merge", "--handles=fail", *words)
        assert (result.returncode, result.stderr) == (0, "")
    assert project.read("again.json") == project.read("leaks.json")


def test_the_pytest_plugin_fails_the_tests_that_leak_handles(project):
    launcher, env = mpi4py_launcher_and_environment("mpich")
    project.write("test_suite.py", (PROGRAMS / "mpi_suite.py").read_text())
    suite = launcher, "-n", "1", sys.executable, "-m", "pytest", "-q", "--leakcheck"
    result = project.leakcheck("--handles=fail", *suite, env=LOOPBACK | env)
    assert "2 failed, 2 passed" in result.stdout, result.stdout
    assert len(re.findall("^The test leaked 2 MPI handles", result.stdout, re.M)) == 2
    assert "4 MPI groups were never freed" in result.stderr and "info object" not in result.stderr


_HANDLE = r"MPI_(Comm|Group|Datatype|Op|Info|Errhandler|File|Message|Request)"
_PARAMETERS = {
    **{letter: rf"MPI_{name} \*" for letter, name in {
        "C": "Comm", "G": "Group", "T": "Datatype", "A": "Datatype", "O": "Op", "I": "Info", "E": "Errhandler",
        "F": "File", "M": "Message", "m": "Message", "Q": "Request", "P": "Request", "q": "Request", "w": "Datatype",
    }.items()},
    **dict.fromkeys("bB", r"void \*"),
    **dict.fromkeys("fio", r"int \*"),
    "n": "int|MPI_Count", "N": r"(int|MPI_Count) \*", "d": r"(int|MPI_Aint) \*", "p": "int", "r": "int",
    "t": "MPI_Datatype", "c": "MPI_Comm", "h": "MPI_Request", "W": "MPI_Win", ".": ".*",
}  # fmt: skip
# These take a handle's address, and neither make nor free one that the program owns.
_CHANGE_NOTHING = re.compile(
    r"MPI_(Cancel|Type_commit|Comm_get_parent|Type_match_size|T_[cp]var_get_info|(Neighbor_a|A)lltoallw(_c)?)"
)


def table():
    source = ROOT / "leakcheck/_watcher/c/interfaces/mpi_table.c"
    forms = {"CALL": ["MPI_{}"], "LARGE": ["MPI_{}", "MPI_{}_c"], "EXTENSION": ["MPIX_{}"]}
    forms["EARLY"] = forms["LARGE"] + forms["EXTENSION"]
    text = source.read_text()
    rows = re.findall(r'^(CALL|LARGE|EXTENSION)\((\w+), \w+, "(.*)"\)$', text, re.M)
    for active, persistent, letters in re.findall(r'^COLLECTIVE\((\w+), (\w+), "(.*)"\)$', text, re.M):
        rows += ("LARGE", active, f"{letters}Q"), ("EARLY", persistent, f"{letters}.P")
    return {name.format(stem): letters for form, stem, letters in rows for name in forms[form]}


def declared(flavour):
    """Returns each function's parameters, as types such as "int *"."""
    text = (
        "#include <mpi.h>\n#if __has_include(<mpi-ext.h>) && defined OPEN_MPI\n#include <mpi-ext.h>\n#endif\n"
    )
    flags = [flag for flag in mpi_flags(flavour) if flag.startswith(("-I", "-D"))]
    header = run([need_program("cc"), "-E", "-P", *flags, "-xc", "-"], input=text).stdout
    return {
        name: [
            re.match(r"\s*(?:const )?(\w+)", each)[1] + " *" * bool(re.search(r"[*\[]", each))
            for each in parameters.split(",")
        ]
        for name, parameters in re.findall(r"\bint\s+(MPIX?_\w+)\s*\(([\w\s,*\[\]]+)\)", header)
    }


@flavours("openmpi", "openmpi5", "mpich", "mpich4", "abi")
def test_the_table_has_every_call_of_the_header_with_its_true_arguments(flavour):
    rows, functions = table(), declared(flavour)
    assert len(functions) > 350
    wanted = {
        name
        for name, types in functions.items()
        if any(re.fullmatch(rf"{_HANDLE} \*", each) for each in types) and not _CHANGE_NOTHING.fullmatch(name)
    }
    assert wanted - set(rows) == set()
    for name in set(rows) & set(functions):
        letters, types = rows[name], functions[name]
        assert len(letters) == len(types), name
        assert all(
            re.fullmatch(_PARAMETERS[letter], each) for letter, each in zip(letters, types, strict=True)
        ), name


def test_every_row_of_the_table_is_in_some_header():
    assert set(table()) <= {name for each in ("openmpi", "openmpi5", "mpich") for name in declared(each)}
