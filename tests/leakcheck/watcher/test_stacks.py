"""Native stacks: that they agree with valgrind's, and that only those in use are kept."""

import os
from xml.etree import ElementTree

import pytest
from watched import SHARED, SIZE, Watched, built, line, place

from support import MiB, need_program, run

pytestmark = pytest.mark.extended


def program(level):
    stripped = built(
        "stacks.cc", "-DLIBRARY", *SHARED, "-s", "-fno-toplevel-reorder", "-lstdc++", name="libstripped.so"
    )
    return built("stacks.cc", level, str(stripped), "-lstdc++")


@pytest.mark.parametrize(
    ("level", "env"),
    [("-O2", {}), ("-O2", {"FROM_MAIN": "1"}), pytest.param("-O0", {}, marks=pytest.mark.slow)],
)
def test_inlined_static_and_stripped_frames_are_named_as_valgrind_names_them(tmp_path, level, env):
    xml = tmp_path / "valgrind.xml"
    run([need_program("valgrind"), "--xml=yes", f"--xml-file={xml}", program(level), "heap"], env=env)
    theirs = [
        (frame.findtext("fn", "???"), frame.findtext("file", ""), int(frame.findtext("line", 0)))
        for frame in ElementTree.parse(xml).findall("error/stack/frame")
    ]
    (leak,) = Watched(program(level), env=env).leaks
    ours = [(frame["function"], os.path.basename(frame["file"]), frame["line"]) for frame in leak["stack"]]
    assert ours[1:] == theirs[1:]
    assert ours[1][0] == "inlined" and (env or ("???", "", 0) in ours)


def test_a_frame_has_its_mangled_name_too():
    (leak,) = Watched(program("-O2")).leaks
    assert ("io::pin(unsigned long)", "_ZN2io3pinEm") in [
        (each["function"], each["mangled"]) for each in leak["stack"]
    ]


def walk(depth):
    """Returns the run, the program's private memory at its end, and the size of its ledger."""
    script = f'{built("varied_stacks.c")} {depth} && cat "$LEAKCHECK_RUN"/*-w* | wc -c'
    watched = Watched("--num-callers=20", "sh", "-c", script)
    return watched, *map(int, watched.output.split())


@pytest.mark.parametrize("depth", [12, pytest.param(14, marks=pytest.mark.slow)])
def test_memory_and_disk_follow_what_is_outstanding_and_no_finding_loses_its_stack(depth):
    source = "varied_stacks.c"
    watched, memory, disk = walk(depth)
    assert [place(leak["stack"]) for leak in watched.leaks] == [line(source, "made")], watched.text
    assert {place(error["stack"]): place(error["related"][0]["stack"]) for error in watched.errors}[
        line(source, "twice")
    ] == line(source, "released")
    assert {place(error["stack"]) for error in watched.errors} == {
        line(source, "freed"),
        line(source, "twice"),
    }
    assert watched.made == 3 + 2 * 2**depth
    assert disk < 2 * MiB and memory < walk(1)[1] + MiB


@pytest.mark.parametrize("children", [25, pytest.param(200, marks=pytest.mark.slow)])
def test_a_kill_at_any_moment_loses_no_earlier_entry(children):
    watched = Watched("--num-callers=20", built("varied_stacks.c"), "14", str(children))
    assert watched.errors == [], watched.text
    (first,) = (leak for leak in watched.leaks if place(leak["stack"]) == line("varied_stacks.c", "child"))
    assert (first["blocks"], first["nbytes"]) == (children, children * SIZE)
