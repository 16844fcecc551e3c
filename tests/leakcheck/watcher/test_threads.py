"""Correct programs with threads get no report from the watcher, and never wait on it for ever."""

import pytest
from watched import SHARED, Watched, built


@pytest.mark.parametrize(
    "case",
    [
        "locked-once-unmapped",
        "moved-in-once-unmapped",
        "unmapped-once-moved-out",
        "allocated-once-freed",
        "freed-again-once-freed",
        "shared-handle",
        "loaded-once-unloaded",
        "reloaded-once-found-gone",
        "unmapped-once-replaced",
        "unmapped-once-unregistered",
    ],
)
def test_another_thread_may_act_before_a_release_has_returned(case):
    program = built("races.c", str(built("meanwhile.c", *SHARED)), "-luring")
    plugins = {
        "PLUGIN": str(built("plugin.c", *SHARED)),
        "LARGER_PLUGIN": str(built("plugin.c", *SHARED, "-DLARGER")),
    }
    Watched(program, case, env={**plugins, "TIDY": "1"}).assert_clean()


def test_a_stack_that_is_forgotten_just_before_its_use_is_taken_again():
    program = built("races.c", str(built("meanwhile.c", *SHARED)), "-luring")
    Watched(program, "forgotten-once-numbered").assert_leak("races.c", "mlock", mark="numbered")


def test_the_watchers_own_work_admits_one_thread_and_leaves_errno_alone():
    watched = Watched(built("under_the_lock.c", "-rdynamic"))
    assert (watched.output, watched.leaks) == ("undisturbed\n", []), watched.text


def test_a_watched_call_does_not_wait_for_the_loader():
    library = built("middleware.c", *SHARED, name="libmpi.so.40")
    Watched(built("host.c"), built("eager_plugin.c", *SHARED, str(library))).assert_clean(made=1)


@pytest.mark.parametrize("rounds", [40, pytest.param(500, marks=pytest.mark.slow)])
def test_a_forked_child_inherits_no_lock_that_we_took(rounds):
    library = built("middleware.c", *SHARED, name="libmpi.so.40")
    Watched(built("forks.c", str(library)), str(rounds)).assert_clean()


@pytest.mark.parametrize(("caller", "made"), [("handler", 1), ("thread", 2)])
def test_a_fork_handler_may_make_a_watched_call_or_wait_for_one(caller, made):
    mpi = built("middleware.c", *SHARED, name="libmpi.so.40")
    library = built("fork_handlers.c", *SHARED, "-DLIBRARY", str(mpi))
    Watched(built("fork_handlers.c", str(library)), caller).assert_clean(made=made)
