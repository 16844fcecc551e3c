"""What verbs and libfabric do on hardware that we lack, shown on stand-ins."""

import errno

import pytest

from btl._transports import verbs
from driven import Driven, run_program

LIFE = "open_device alloc_pd dealloc_pd close_device"
READ, WRITE = verbs.IBV_ACCESS_REMOTE_READ, verbs.IBV_ACCESS_REMOTE_WRITE


@pytest.mark.parametrize(
    ("refused", "offer"),
    [
        (0, "LOCAL_WRITE|REMOTE_READ|REMOTE_WRITE rma,network,revocation"),
        (WRITE, "LOCAL_WRITE|REMOTE_READ rma,network,revocation"),
        (READ | WRITE, "LOCAL_WRITE network"),
    ],
)
def test_an_adapter_offers_only_the_access_that_it_grants(adapter, refused, offer):
    result = run_program("use_an_adapter", env=adapter | {"REFUSED": str(refused)})
    assert (result.stdout, result.stderr) == (f"{LIFE} {offer}\n", "")


@pytest.mark.parametrize(
    ("linux", "status", "calls"),
    [("old-linux", 0, f"fork_init {LIFE}"), ("old-linux", 1, LIFE), ("this-linux", 0, LIFE)],
    ids=["off", "on", "needless"],
)
def test_fork_safety_is_turned_on_where_it_is_needed(adapter, linux, status, calls):
    result = run_program("use_an_adapter", linux, env=adapter | {"FORK_STATUS": str(status)})
    assert result.stdout.startswith(f"{calls} LOCAL_WRITE") and not result.stderr


def test_an_adapter_is_refused_if_it_is_too_late_for_fork_safety(adapter):
    late = {"FORK_STATUS": "0", "FORK_ERROR": str(errno.EINVAL)}
    result = run_program("use_an_adapter", "old-linux", env=adapter | late)
    assert result.stdout == "fork_init " and "UnavailableError" in result.stderr
    assert "RDMAV_FORK_SAFE=1" in result.stderr


@pytest.mark.parametrize(("call", "calls"), [("open_device", "open_device close_device"), ("alloc_pd", LIFE)])
def test_ctrl_c_while_an_adapter_opens_loses_no_handle(adapter, call, calls):
    result = run_program("use_an_adapter", env=adapter | {"INTERRUPT": call})
    assert (result.stdout, result.stderr) == (f"{calls} interrupted\n", "")


def test_efa_direct_does_not_hide_the_fabric_behind_it(libfabric):
    with Driven() as process:
        opened, capabilities = process("open_with_efa_direct_listed_first()")
    assert len(opened) == 1 and opened != [b"efa-direct"]
    assert "rma" in capabilities and "transfers" not in capabilities


@pytest.mark.parametrize("has_bypass", [True, False])
def test_keys_stay_apart_above_a_provider_that_caches(libfabric, has_bypass):
    """tests/guest has the real cache of the verbs provider, whose handles never repeat. Those of efa do."""
    with Driven() as process:
        outcome = process("register_above_a_cache(has_bypass)", has_bypass=has_bypass)
    assert outcome == {"remote keys": 2 if has_bypass else 1, "revocation": has_bypass, "left open": 0}
