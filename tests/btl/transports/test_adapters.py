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


@pytest.mark.parametrize(("status", "error"), [(0, 0), (0, errno.EINVAL), (1, 0)], ids=["off", "late", "on"])
def test_fork_safety_is_turned_on_where_it_is_needed(adapter, status, error):
    result = run_program(
        "use_an_adapter", env=adapter | {"FORK_STATUS": str(status), "FORK_ERROR": str(error)}
    )
    assert result.stdout.startswith(f"{'fork_init ' * (status == verbs.IBV_FORK_DISABLED)}{LIFE} LOCAL_WRITE")
    assert ("RDMAV_FORK_SAFE=1" in result.stderr) == bool(error)


@pytest.mark.parametrize(("call", "calls"), [("open_device", "open_device close_device"), ("alloc_pd", LIFE)])
def test_ctrl_c_while_an_adapter_opens_loses_no_handle(adapter, call, calls):
    result = run_program("use_an_adapter", env=adapter | {"INTERRUPT": call})
    assert (result.stdout, result.stderr) == (f"{calls} interrupted\n", "")


def test_efa_direct_does_not_hide_the_fabric_behind_it(libfabric):
    with Driven() as process:
        opened, capabilities = process("open_with_efa_direct_listed_first()")
    assert len(opened) == 1 and opened != [b"efa-direct"]
    assert "rma" in capabilities and "transfers" not in capabilities
