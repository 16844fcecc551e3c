"""Pinning through syscall(), and what current releases of liburing and libibverbs add."""

import os

import pytest
from watched import NEWEST, SHARED, SIZE, Watched, built, newest

from support import need_program

SOURCE = "system_calls.c"


def without_ipc_lock():
    return (
        () if os.geteuid() else (need_program("setpriv"), "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock")
    )


def raw(*arguments):
    return Watched(built(SOURCE, "-luring"), *arguments)


@pytest.mark.parametrize("way", ["mlock", "mlock2", "buffers", "table", "update"])
def test_a_leak_through_syscall_is_caught_at_its_line_and_its_twin_passes(way):
    raw(way, "leak").assert_leak(SOURCE, "syscall", mark=way)
    raw(way, "correct").assert_clean(made=1)


def test_liburing_may_release_what_the_system_call_registered():
    raw("buffers", "mixed").assert_clean(made=1)


@pytest.mark.parametrize(
    ("way", "case", "kind"),
    [
        ("mlock", "unmapped", "unmapped-while-held"),
        ("buffers", "closed", "closed-while-held"),
        ("buffers", "closed-by-number", "closed-while-held"),
    ],
)
def test_what_the_kernel_cleans_up_is_a_warning(way, case, kind):
    raw(way, case).assert_warning(SOURCE, case, kind)


@pytest.mark.parametrize(("case", "kernels"), [("closed", []), ("left-mapped", ["unexplained-pinning"])])
def test_a_closed_ring_keeps_its_buffers_pinned_while_it_is_mapped(case, kernels):
    # Some kernels leave a ring's buffers out of VmPin for a process that has CAP_IPC_LOCK.
    watched = Watched(*without_ipc_lock(), built(SOURCE, "-luring"), "buffers", case)
    assert [warning["kind"] for warning in watched.warnings] == ["closed-while-held", *kernels], watched.text


def test_memory_may_go_just_before_its_ring_but_not_while_the_ring_is_at_work():
    raw("buffers", "torn-down").assert_warning(SOURCE, "closed", "closed-while-held")
    raw("buffers", "used").assert_misuse(SOURCE, "unmapped", "unmapped-while-held")
    raw("buffers", "unmapped").assert_leak(SOURCE, "syscall", mark="buffers", after=["unmapped"])


def test_ctypes_is_seen_to_call_syscall(project):
    mlock = {"x86_64": 149}.get(os.uname().machine, 228)
    source = f"""
        import ctypes
        memory = ctypes.create_string_buffer(64)
        ctypes.CDLL("libc.so.6").syscall({mlock}, memory, ctypes.c_size_t(64))
    """
    (leak,) = Watched(project.write("program.py", source)).leaks
    assert [(frame["function"], frame["line"]) for frame in leak["stack"]] == [
        ("syscall", 0),
        ("<module>", 3),
    ]


def ring(*arguments):
    watched = Watched(built("uring_newest.c", *newest("uring")), *arguments)
    if watched.report["runs"][0]["status"] == 77:
        pytest.skip("this kernel's io_uring is too old")
    return watched


@pytest.mark.parametrize("case", ["resized", "no-descriptor"])
def test_a_ring_keeps_its_buffers_when_its_queue_or_descriptor_changes(case):
    ring(case).assert_clean(made=2)
    ring(case, "leak").assert_leak("uring_newest.c", "io_uring_register_buffers", nbytes=2 * SIZE)


@pytest.mark.parametrize(
    ("case", "function", "buffers"),
    [
        ("cloned", "io_uring_clone_buffers", 2),
        ("part", "io_uring_clone_buffers_offset", 1),
        ("replaced", "__io_uring_clone_buffers", 2),
    ],
)
def test_a_clone_keeps_its_pages_pinned(case, function, buffers):
    ring(case).assert_clean()
    leaking = ring(case, "leak")
    leaking.assert_leak(
        "uring_newest.c", function, mark=case, nbytes=buffers * SIZE, after=["freed"] * buffers
    )
    assert "Memory was freed while registered (io_uring)" in leaking.text


def verbs(*arguments):
    """The host has no adapter, so this is a stand-in that is built against the current header."""
    newest("ibverbs")
    library = built("verbs_newest.c", f"-I{NEWEST}/include", "-DLIBRARY", *SHARED)
    return Watched(built("verbs_newest.c", f"-I{NEWEST}/include", str(library)), *arguments)


@pytest.mark.parametrize("call", ["ibv_reg_mr_ex", "ibv_reg_buf_mr"])
def test_a_current_verbs_registration_is_watched(call):
    verbs(call, "leak").assert_leak("verbs_newest.c", call, mark=call)
    verbs(call, "correct").assert_clean(made=1)
    verbs(call, "unmapped").assert_misuse("verbs_newest.c", "unmapped", "unmapped-while-held")


@pytest.mark.parametrize(
    "arguments", [("on-demand", "unmapped"), ("dmabuf", "unmapped"), ("plain", "handed-over")]
)
def test_a_region_that_does_not_depend_on_our_memory_or_on_us_passes(arguments):
    verbs(*arguments).assert_clean(made=1)


def test_freeing_a_large_table_does_not_list_it_for_each_buffer():
    program = built("many_buffers.c", "-luring")
    watched = Watched(program, "idle")
    watched.assert_warning("many_buffers.c", "closed", "closed-while-held")
    assert int(watched.output) < 1 << 20
    Watched(program, "used").assert_misuse("many_buffers.c", "freed", "unmapped-while-held")


def test_a_ring_whose_lock_is_busy_is_not_taken_to_have_worked():
    watched = Watched(built("many_buffers.c", "-luring"), "observed")
    watched.assert_warning("many_buffers.c", "closed", "closed-while-held")


def test_a_lock_that_the_limit_refuses_is_no_finding_but_the_report_says_what_it_could_not_see():
    watched = Watched(*without_ipc_lock(), built("lock_shapes.c"), "over-the-limit")
    assert (watched.leaks, watched.errors, watched.warnings) == ([], [], [])
    assert "Linux refused 1 call to mlock" in watched.text
    assert "refused 1" not in Watched(built("lock_shapes.c"), "refused").text
