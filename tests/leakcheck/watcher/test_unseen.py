"""The gate never passes, in silence, what it could not see."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from sources import PROGRAMS
from watched import SHARED, SIZE, SOURCES, Watched, built

from support import need_program, run

pytestmark = pytest.mark.extended

ALL_CLEAR = "No leak of registered memory was found"
WAYS = (
    "execv execve execvp execvpe execl execlp execle fexecve execveat syscall vfork posix_spawn posix_spawnp"
)
FORMATS = "log", "xml", "json", "junit", "html", "sarif", "gitlab"


def assert_warns(watched, text):
    assert (watched.status, watched.leaks, watched.errors) == (0, [], []), watched.text
    (warning,) = watched.warnings
    assert text in warning["message"] and ALL_CLEAR not in watched.text


@pytest.fixture
def as_root():
    """A folder that another user can reach."""
    if os.geteuid():
        pytest.skip("only root can change its user")
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


def test_the_summary_speaks_only_of_registered_memory():
    text = Watched(built("heap.c"), "unlocked").text
    assert ALL_CLEAR in text and "Memory from malloc was not checked" in text
    assert "heap" not in text.lower().replace(str(built("heap.c")).lower(), "")


def test_what_is_outstanding_at_a_normal_exit_is_definitely_lost():
    Watched("--errors-for-leak-kinds=definite", built("mlock.c"), "leak").assert_leak("mlock.c", "mlock")
    assert [leak["kind"] for leak in Watched(built("mlock.c"), "killed").leaks] == ["possible"]


def test_a_run_that_was_not_watched_fails_and_so_does_its_merge(project):
    command = sys.executable, PROGRAMS / "broken_watcher.py", "-q"
    leak = built("mlock.c"), "leak"
    result = project.run(*command, "--json-file=a.json", "--write-baseline=b.json", *leak)
    assert (result.returncode, "the watcher cannot be loaded" in result.stderr) == (23, True)
    assert all(line.startswith("==") for line in result.stderr.splitlines())
    for baseline in ("", "a.json", "b.json"):
        merged = project.leakcheck(f"--baseline={baseline}", "--merge", "a.json")
        assert (merged.returncode, "the watcher cannot be loaded" in merged.stderr) == (23, True)
    for option in ("--native=no", "--kernel-check=warn"):
        assert project.run(*command, option, *leak).returncode == 0


@pytest.mark.parametrize("way", [*WAYS.split(), "system", "popen"])
def test_a_child_is_followed_although_its_environment_was_cleared(way):
    Watched(built("starts.c"), way, built("mlock.c")).assert_leak("mlock.c", "mlock")


def test_a_child_keeps_the_preloads_and_options_that_it_was_given():
    variables = "LD_PRELOAD=libm.so.6", "ASAN_OPTIONS=a=1", "LEAKCHECK_RUNNER=x"
    printed = Watched(
        "env", "-i", *variables, "printenv", "LD_PRELOAD", "ASAN_OPTIONS", "LEAKCHECK_RUNNER"
    ).output
    assert printed.endswith(".so:libm.so.6\nverify_asan_link_order=0:a=1\nx\n")


@pytest.mark.parametrize("way", ["execl", "fexecve", "syscall", "posix_spawnp"])
def test_a_static_child_is_named(way):
    static = built("mlock.c", "-static")
    watched = Watched(built("starts.c"), way, static)
    assert f"{static} is statically linked" in watched.warnings[0]["message"] and watched.status == 0


def test_a_static_child_is_named_even_if_it_is_gone(tmp_path):
    shutil.copy(built("heap.c", "-static"), tmp_path / "helper")
    script = "./helper unlocked; rm helper"
    assert_warns(
        Watched("--kernel-check=no", "sh", "-c", script, cwd=tmp_path), "helper is statically linked"
    )


def test_a_child_for_another_c_library_gets_no_watcher(tmp_path):
    loader = tmp_path / "ld-musl-any.so.1"
    loader.symlink_to(next(word for word in run(["ldd", "/bin/sh"]).stdout.split() if "/ld-" in word))
    program = built("mlock.c", f"-Wl,--dynamic-linker={loader}")
    watched = Watched("--kernel-check=no", "env", program, "leak")
    assert_warns(watched, f"{program} is built for another architecture or C library")


def test_a_child_of_another_user_is_watched_or_else_named(as_root):
    program = shutil.copy(built("mlock.c"), as_root)
    command = need_program("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups", program, "leak"
    watched = Watched(*command)
    watched.assert_leak("mlock.c", "mlock")
    Watched(shutil.copy(built("at_exit.c"), as_root), "other-user").assert_leak("at_exit.c", "mlock")
    (as_root / "private").mkdir(0o700)
    shut_out = Watched("--kernel-check=no", *command, env={"TMPDIR": str(as_root / "private")})
    assert_warns(shut_out, f"{program} ran as another user")
    assert "ld.so" not in watched.text + shut_out.text


def test_a_process_that_loses_its_way_to_the_ledger_is_named(as_root):
    assert_warns(Watched("--kernel-check=no", built("at_exit.c"), "other-root", as_root), "could not reach")


def test_a_child_that_outlives_the_program_rules_out_the_all_clear():
    watched = Watched("sh", "-c", f"{built('mlock.c')} correct; sleep 4 >/dev/null 2>&1 & sleep 1")
    assert (watched.status, "outlived the program" in watched.text, ALL_CLEAR in watched.text) == (
        0,
        True,
        False,
    )


def test_ranks_on_other_hosts_are_a_warning_unless_each_rank_runs_the_command():
    sizes = {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}
    launcher = "env", *(f"{name}={value}" for name, value in sizes.items()), "sleep", "1"
    assert_warns(Watched(*launcher), "Ranks on other hosts")
    Watched(*launcher, env=sizes).assert_clean()


def static_liburing():
    return built("uring.c", run([need_program("cc"), "-print-file-name=liburing.a"]).stdout.strip())


def test_what_only_the_kernel_counts_at_exit_is_a_warning():
    assert_warns(Watched(static_liburing(), "leak"), f"The kernel counts {SIZE:,} bytes")
    Watched(static_liburing(), "correct").assert_clean()
    Watched("--kernel-check=no", static_liburing(), "leak").assert_clean()


def test_the_count_comes_after_a_librarys_destructors():
    library = built("at_exit.c", *SHARED, "-DLIBRARY")
    Watched("env", f"LD_PRELOAD={library}", "sleep", "0.3").assert_clean()


def test_the_count_does_not_trip_a_programs_seccomp_filter():
    Watched(built("at_exit.c"), "sandbox").assert_clean()


def test_both_warnings_are_in_every_format_and_are_no_activity(project):
    script = f"{built('heap.c', '-static')} unlocked; {static_liburing()} leak"
    options = (f"--{name}-file=out/{name}" for name in FORMATS)
    result = project.leakcheck("-q", "--annotate=github", *options, "sh", "-c", script)
    assert (result.returncode, result.stdout.count("::warning") >= 2) == (0, True)
    for text in (result.stdout, *(project.read(f"out/{name}") for name in FORMATS)):
        assert "is statically linked" in text and f"The kernel counts {SIZE:,} bytes" in text
    assert project.leakcheck("--require-activity=yes", "--merge", "out/json").returncode == 23


@pytest.mark.parametrize(("version", "printed"), [("IBVERBS_1.0", "0 10\n"), ("IBVERBS_1.1", "0 11\n")])
def test_weak_and_versioned_references_are_bound_as_without_us(version, printed):
    flags = "-DLIBRARY", f"-Wl,--version-script={SOURCES / 'bindings.map'}", "-Wl,--hash-style=sysv"
    program = built("bindings.c", f'-DVERSION="{version}"', str(built("bindings.c", *SHARED, *flags)))
    watched = Watched(program)
    assert watched.output == run([program]).stdout == printed
    assert ("bound to an old version" in watched.text) == (version == "IBVERBS_1.0")
