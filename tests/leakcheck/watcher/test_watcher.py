"""The watcher itself: stacks, processes, and living beside mpool."""

import os
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from sources import PROGRAMS
from watched import SHARED, SIZE, SOURCES, Watched, built, line, place

from support import ROOT, compile_c, need_program

slow = pytest.mark.slow
NOT_WATCHED = "Native calls were not watched: "
LOCK = """\
import ctypes, mmap
libc = ctypes.CDLL("libc.so.6")
memory = mmap.mmap(-1, 4096)
page = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(memory)))
"""


def test_a_library_unloaded_with_registrations_alive_keeps_its_lines(tmp_path):
    """The second library gets the first one's addresses, and each is named by a relative path."""
    names = "one.so", os.fsdecode(b'tw\xff"o.so')
    for name in names:
        shutil.copy(built("plugin.c", *SHARED), tmp_path / name)
    command = built("host.c"), *(f"./{name}" for name in names)
    watched = Watched(*command, cwd=tmp_path)
    assert [error["message"] for error in watched.errors] == [
        f"{name} was unloaded while registrations that it made were alive" for name in names
    ]
    for error, name in zip(watched.errors, names, strict=True):
        _, maker, caller = error["related"][0]["stack"]
        assert (maker["function"], maker["library"]) == ("start", str(tmp_path / name))
        assert [place([maker]), place([caller])] == [line("plugin.c", "made"), line("host.c", "start")]
        assert place(error["stack"]) == line("host.c", "unloaded")
    assert [place(leak["stack"]) for leak in watched.leaks] == [line("plugin.c", "made")] * 2
    Watched(*command, cwd=tmp_path, env={"TIDY": "1"}).assert_clean(made=2)


def test_a_plugin_reaches_its_own_local_library_even_from_its_destructor():
    library = built("middleware.c", *SHARED, name="libmpi.so.40")
    plugin = built("plugin.c", *SHARED, "-DWITH_MPI", str(library))
    Watched(built("host.c"), plugin, plugin).assert_clean(made=2)


def test_each_plugin_reaches_its_own_copy_of_a_library(project):
    copies = [built("middleware.c", *SHARED, name=name) for name in ("libmpi.so.40", "libmpi.so.12")]
    plugins = [str(built("plugin.c", *SHARED, "-DWITH_MPI", str(copy))) for copy in copies]
    source = (
        f"import ctypes, os\nfor plugin in list(map(ctypes.CDLL, {plugins})): plugin.start()\nos._exit(0)"
    )
    leaks = Watched(project.write("program.py", source)).leaks
    assert {leak["stack"][0]["library"] for leak in leaks} == set(map(str, copies))


def test_unloading_the_library_that_was_called_is_an_error_too(project):
    library = built("middleware.c", *SHARED, name="libmpi.so.40")
    source = f"""
        import ctypes, _ctypes
        mpi = ctypes.CDLL({str(library)!r})
        mpi.MPI_Alloc_mem(64, None, ctypes.byref(ctypes.c_void_p()))
        _ctypes.dlclose(mpi._handle)
    """
    (error,) = Watched(project.write("program.py", source)).errors
    assert error["message"] == "libmpi.so.40 was unloaded while registrations made through it were alive"


def test_a_program_that_was_replaced_gets_no_wrong_lines(tmp_path):
    shutil.copy(built("mlock.c"), tmp_path / "app")
    watched = Watched("sh", "-c", f"./app leak; cp {built('host.c')} app", cwd=tmp_path)
    assert {frame["line"] for frame in watched.leaks[0]["stack"][:2]} == {0}
    assert "app was changed or removed during the run" in watched.text


def test_ctypes_is_seen_to_unmap(project):
    (warning,) = Watched(
        project.write("a.py", LOCK + "libc.mlock(page, 1)\nlibc.munmap(page, 4096)")
    ).warnings
    assert (warning["kind"], warning["stack"][1]["line"]) == ("unmapped-while-held", 6)


@pytest.mark.parametrize(("case", "mark"), [("leak", "made"), ("twice", "twice"), ("freed", "freed")])
def test_every_format_names_the_line_and_generated_suppressions_silence_it(project, case, mark):
    source = project.write("uring.c", (SOURCES / "uring.c").read_text())  # JUnit names only the user's files.
    command = compile_c(source, project.path / "uring", f"-I{SOURCES}", "-luring"), case
    outputs = "--xml=yes", "--xml-file=a.xml", "--junit-file=j.xml", "--html-file=a.html"
    result = project.leakcheck(*outputs, "--gen-suppressions=all", *command)
    text, (_, number) = result.stderr, line("uring.c", mark)
    assert result.returncode == 23
    assert f"main (uring.c:{number})" in text and f"uring.c:{number}" in project.read("a.html")
    assert ElementTree.parse(project.path / "a.xml").findtext("error/stack/frame[2]/line") == str(number)
    assert ElementTree.parse(project.path / "j.xml").find(".//testcase").get("line") == str(number)
    project.write("known.supp", text[text.index("{\n") : text.index("}\n") + 2])
    assert project.leakcheck("--suppressions=known.supp", *command).returncode == 0


def test_the_suppressions_in_the_manual_work(project):
    manual = (ROOT / "docs/native-programs.md").read_text()
    known = project.write("known.supp", manual[manual.index("{\n") : manual.rindex("}\n") + 2])
    for command in (built("uring.c", "-luring"), "closed"), (built("mlock.c"), "unmapped"):
        watched = Watched("--fail-on-warnings=yes", f"--suppressions={known}", *command)
        assert watched.status == 0 and watched.warnings[0]["suppressed_by"]


def test_a_program_that_crashes_is_still_reported():
    watched = Watched(built("mlock.c"), "killed")
    assert (watched.status, place(watched.leaks[0]["stack"])) == (-6, line("mlock.c", "made"))


@pytest.mark.parametrize("rounds", [1000, pytest.param(50_000, marks=slow)])
def test_threads_forks_and_signal_handlers_lose_nothing_and_fill_no_disk(rounds):
    script = f'timeout -s KILL 110 {built("stress.c")} {rounds} && cat "$LEAKCHECK_RUN"/*-w* | wc -c'
    watched = Watched("sh", "-c", script)
    assert watched.errors == [], watched.text
    assert {place(leak["stack"]): leak["blocks"] for leak in watched.leaks} == {
        line("stress.c", "thread"): 4,
        line("stress.c", "child"): 20,
    }
    assert watched.made > 8 * rounds and int(watched.output) < 4 << 20


def test_many_registrations_outgrow_the_first_table(project):
    source = LOCK + "import signal\nsignal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    source += "for offset in range(3000):\n    libc.mlock(ctypes.c_void_p(page.value + offset), 1)"
    script = project.write("program.py", source)
    assert [leak["blocks"] for leak in Watched(script).leaks] == [3000]
    cramped = Watched("sh", "-c", f"ulimit -f 200; {sys.executable} {script} && echo finished")
    assert (cramped.status, cramped.output) == (23, "finished\n")
    assert {error["kind"] for error in cramped.errors} == {"ledger-full"}


@pytest.mark.parametrize(
    ("harm", "kind"),
    [
        ("shutil.rmtree(os.environ['LEAKCHECK_RUN'])", "ledger-damaged"),
        ("resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))", "ledger-full"),
    ],
)
def test_a_ledger_that_cannot_be_written_fails_the_gate_and_not_the_program(project, harm, kind):
    calls = "print(libc.mlock(page, 1), libc.munlock(page, 1), libc.munlock(page, 1))"
    watched = Watched(project.write("program.py", f"{LOCK}import os, resource, shutil\n{harm}\n{calls}"))
    assert (watched.status, watched.output) == (23, "0 0 0\n")
    assert {error["kind"] for error in watched.errors} == {kind}


def test_dlsym_errno_and_other_preloads_work_as_without_us():
    library = built("lookups.c", *SHARED, "-DLIBRARY")
    watched = Watched("sh", "-c", f'LD_PRELOAD="$LD_PRELOAD:{library}" {built("lookups.c")}')
    assert [each["pid"] for each in watched.report["processes"] if each["made"]] == [int(watched.output)]
    watched.assert_clean(made=1)
    inherited = Watched("printenv", "LD_PRELOAD", env={"LD_PRELOAD": "libm.so.6"})
    assert inherited.output.endswith(".so:libm.so.6\n")


def test_a_program_with_an_allocator_of_its_own_is_watched():
    sanitized = built("mlock.c", "-fsanitize=address")
    Watched(sanitized, "freed", env={"ASAN_OPTIONS": "detect_leaks=0"}).assert_error("mlock.c", "freed")


def test_options_turn_it_off_or_keep_it_from_children():
    leak = built("mlock.c"), "leak"
    Watched("--native=no", *leak).assert_clean(made=0)
    Watched("--trace-children=no", "sh", "-c", '"$@"; true', "sh", *leak).assert_clean(made=0)
    (shallow,) = Watched("--trace-children=no", "--num-callers=1", *leak).leaks
    assert len(shallow["stack"]) == 1


def test_a_static_program_is_said_to_be_unwatched():
    static = built("mlock.c", "-static")
    expected = f"{NOT_WATCHED}{static} is statically linked."
    watched = Watched("-q", static, "leak")
    assert (watched.status, [error["message"] for error in watched.errors]) == (23, [expected])
    child = Watched("--kernel-check=no", "sh", "-c", "./mlock leak", cwd=static.parent)
    assert (child.status, [warning["message"] for warning in child.warnings]) == (0, [expected])


def test_the_systems_ldconfig_is_not_mentioned_but_another_program_of_that_name_is():
    script = f"import subprocess\nsubprocess.run([{need_program('/sbin/ldconfig')!r}, '-p'], check=True)\n"
    watched = Watched("-q", sys.executable, "-c", f"{script}{LOCK}libc.mlock(page, 4096)")
    assert (len(watched.leaks), watched.report["blind_spots"]) == (1, [])
    assert NOT_WATCHED not in watched.text
    namesake = built("mlock.c", "-static", name="ldconfig")
    notes = Watched("sh", "-c", f"{namesake} leak; true").report["blind_spots"]
    assert f"{NOT_WATCHED}{namesake} is statically linked." in notes


def test_a_setgid_program_is_said_to_be_unwatched(tmp_path):
    groups = [65534] if os.getuid() == 0 else [group for group in os.getgroups() if group != os.getgid()]
    if not groups or os.statvfs(tmp_path).f_flag & os.ST_NOSUID:
        pytest.skip("no setgid program can be made here")
    program = Path(shutil.copy(built("mlock.c"), tmp_path))
    os.chown(program, -1, groups[0])
    program.chmod(0o2750)
    watched = Watched("-q", program, "leak")
    child = Watched("-q", "env", program, "leak")
    assert (watched.status, child.status) == (23, 0)
    for text in (watched.text, child.text):
        assert f"{NOT_WATCHED}{program} is setuid, setgid or has capabilities." in text


def test_the_kernel_check_knows_of_what_the_watcher_saw(project):
    source = f"import leakcheck\nleakcheck.snapshot()\n{LOCK}libc.mlock(page, 4096)"
    watched = Watched("--kernel-check=fail", project.write("program.py", source))
    assert (len(watched.leaks), watched.errors, len(watched.report["processes"])) == (1, [], 1)


@pytest.mark.parametrize(
    "name", ["mlock", "uring", "functions", "library", *(pytest.param(n, marks=slow) for n in ("ucx", "ofi"))]
)
def test_what_mpool_registers_counts_once(project, name):
    """With idle regions, memory unmapped under them, spare chunks, and the program's own lock."""
    if name == "library":
        compile_c(SOURCES / "transport.c", project.path / "transport.so", *SHARED)
    watched = Watched("--kernel-check=fail", PROGRAMS / "mpool_beside_mlock.py", name, SIZE, cwd=project.path)
    assert [(leak["kind"], leak["nbytes"]) for leak in watched.leaks] == [("definite", SIZE)], watched.text
    assert watched.errors == [], watched.text
