"""The native watcher on Soft-RoCE."""

import sys

import pytest

from support import TESTS

sys.path.insert(0, str(TESTS / "leakcheck" / "helpers"))
from watched import Watched, built

pytestmark = pytest.mark.slow


def verbs(case):
    return Watched(built("verbs.c", "-libverbs"), case, timeout=300)


def test_a_leak_is_caught_at_its_line_and_its_twin_passes():
    leaking = verbs("leak")
    leaking.assert_leak("verbs.c", leaking.leaks[0]["stack"][0]["function"])
    assert leaking.leaks[0]["stack"][0]["function"] in (
        "ibv_reg_mr",
        "ibv_reg_mr_iova2",
    )  # The macro's choice.
    verbs("correct").assert_clean(made=1)


def test_a_call_inside_another_counts_once():
    verbs("inner-call").assert_leak("verbs.c", "ibv_reg_mr", mark="inner-call")


@pytest.mark.parametrize("case", ["twice", "unmapped", "freed"])
def test_a_misuse_is_caught_at_its_line(case):
    verbs(case).assert_error("verbs.c", case)


@pytest.mark.parametrize("case", ["closed", "device-closed"])
def test_a_region_that_outlives_its_context_is_one_definite_leak(case):
    watched = verbs(case)
    watched.assert_leak("verbs.c", watched.leaks[0]["stack"][0]["function"], after=[case])


def test_ibv_rc_pingpong():
    command = "ibv_rc_pingpong -d rxe0 -g 1 -n 20 -e -p 4711"
    script = f"""
        {command} > /dev/null & server=$!
        until ss -Hltn | grep -q :4711; do kill -0 $server || exit 1; sleep 0.2; done
        {command} 127.0.0.1 && wait $server
    """
    watched = Watched("sh", "-c", script, timeout=300)
    watched.assert_clean(made=2)
    assert "20 iters" in watched.output


def test_ucx_over_verbs_counts_once_and_may_keep_its_own():
    env = {"UCX_TLS": "rc_verbs,ud_verbs", "UCX_NET_DEVICES": "rxe0:1", "UCX_IB_GID_INDEX": "1"}
    leaking = Watched(built("ucx.c", "-lucp"), "leak", env=env, timeout=300)
    leaking.assert_leak("ucx.c", "ucp_mem_map", kind="possible")  # That program ends with _exit.
    watched = Watched(built("ucx.c", "-lucp"), "worker", env=env, timeout=300)
    watched.assert_clean()
    assert watched.made > 1 and "registrations of their own" in watched.text


def test_mpool_counts_its_verbs_regions_once():
    source = """if True:
        import mpool
        with mpool.Runtime("verbs") as runtime:
            runtime.pool().register(bytearray(1 << 20)).release()
            runtime.pool().register(bytearray(4096))
    """
    watched = Watched(sys.executable, "-c", source, timeout=300)
    assert [(leak["kind"], leak["nbytes"]) for leak in watched.leaks] == [("definite", 4096)]
    assert watched.errors == []
