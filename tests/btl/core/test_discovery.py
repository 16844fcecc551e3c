import pickle

import pytest

import btl
import mpool
from btl._core.discovery import RULES
from support import MiB, run


class Adapter(btl.Device):
    capabilities, addressing, modes, progress = ("rma", "network"), "offset", ("local_key",), "manual"
    access, threading, overlap = btl.Access.LOCAL_WRITE | btl.Access.REMOTE_READ, "serialized", False
    max_region_bytes, max_transfer_bytes, max_regions = MiB, 1000, 10

    def register(self, request):
        return request.address

    def deregister(self, key):
        pass


class Card(btl.Component):
    name = "card"

    def __init__(self, absence=None):
        self.absence, self.calls = absence, []

    def probe(self):
        if self.absence:
            raise btl.UnavailableError(self.absence)

    def open(self):
        self.calls.append("open")
        self.on_close(lambda: self.calls.append("callback"))
        return [Adapter("hca0"), Adapter("hca1", max_regions=5)]

    def close(self):
        self.calls.append("close")

    def unload(self):
        self.calls.append("unload")


# A hint, values that hca0 satisfies, one that it does not, and the rejection.
CASES = [
    ("name", ["card", "c*", "card:hca?", "*:hca0"], "card:mlx*", "supported card:hca0; requested card:mlx*"),
    (
        "capabilities",
        [(), "rma", "RMA | network"],
        "rma,transfers",
        "supported rma, network; requested rma, transfers",
    ),
    (
        "access",
        [0, btl.Access.REMOTE_READ, "local_write", "remote-read"],
        6,
        "supported local_write, remote_read; requested remote_read, remote_write",
    ),
    ("memory", ["host"], ["cuda"], "supported host; requested cuda"),
    ("addressing", ["offset"], "virtual", "supported offset; requested virtual"),
    (
        "modes",
        ["local_key no_overlap", "local_key,no_overlap,mapped"],
        "none",
        "required local_key, no_overlap; accepted none",
    ),
    ("threading", ["caller", "serialized"], "concurrent", "supported serialized; requested concurrent"),
    ("progress", ["manual"], "auto", "supported manual; requested auto"),
    ("region_bytes", [0, MiB], MiB + 1, "supported 1,048,576; requested 1,048,577"),
    ("transfer_bytes", [1000], 1001, "supported 1,000; requested 1,001"),
    ("regions", [10], 11, "supported 10; requested 11"),
]


def rejections(hints):
    return btl.query(hints, transports=[Card()], rejected=True)[0].rejections


@pytest.mark.parametrize(
    ("hint", "matching", "excessive", "rejection"), CASES, ids=[case[0] for case in CASES]
)
def test_each_hint(hint, matching, excessive, rejection):
    for value in [None, *matching]:
        assert rejections({hint: value}) == ()
    assert rejections(btl.Hints(**{hint: excessive})) == (f"{hint}: {rejection}",)


def test_every_rejection_is_shown_at_once():
    assert [text.partition(":")[0] for text in rejections({case[0]: case[2] for case in CASES})] == list(
        RULES
    )


def test_a_query_gives_the_matches_and_closes_what_it_opened():
    card = Card()
    (offer,) = btl.query({"regions": 6}, transports=[card])
    assert (offer.name, offer.active_ports, offer.supported["regions"]) == ("card:hca0", 1, 10)
    assert card.calls == ["open", "callback", "close", "unload"]


@pytest.mark.parametrize("opened", [None, Adapter(), [Adapter], [Adapter("a"), Adapter("a")]])
def test_an_open_that_returns_the_wrong_thing_is_named_and_closed(opened):
    card = Card()
    card.open = lambda: opened
    with pytest.raises(ValueError, match=r"card: open\(\) (must return a list|gave two)"):
        btl.query(transports=[card])
    assert card.calls == ["close"]


@pytest.mark.parametrize(
    "make",
    [
        lambda **traits: btl.from_functions("nic", id, id, **traits),
        lambda **traits: btl.Simulated("nic", {"0": 1}, backend="mlock", **traits),
    ],
)
def test_a_wrapped_or_simulated_transport_can_say_what_it_offers(make):
    nic = make(capabilities="rma", addressing="virtual")
    offers = btl.query({"capabilities": "rma", "addressing": "virtual"}, transports=[nic, "mlock"])
    assert [offer.name for offer in pickle.loads(pickle.dumps(offers))] == ["nic:0"]


@pytest.mark.parametrize(("card", "hints"), [(Card("no card here"), {}), (Card(), {"name": "other"})])
def test_the_probe_and_the_name_come_before_opening(card, hints):
    assert btl.query(hints, transports=[card]) == []
    with pytest.raises(btl.UnavailableError, match=r"no card here|supported card; requested other"):
        mpool.Runtime([card], hints=hints)
    assert card.calls == []


def test_a_query_leaves_transports_in_use_alone():
    card, (device,) = Card(), btl.find("mlock").open()
    with mpool.Runtime([card]):
        assert len(btl.query(transports=[card, "mlock"])) == 3
        assert card.calls == ["open"] and not device._state.is_closed
    btl.find("mlock").close()


def test_a_runtime_gives_pools_only_to_matches():
    with mpool.Runtime(["mlock", Card()], hints={"capabilities": "rma", "regions": 6}) as runtime:
        assert list(runtime.pools) == ["card:hca0"]
    with pytest.raises(btl.UnavailableError, match="card:hca1: regions: supported 5; requested 11"):
        mpool.Runtime([Card()], hints=btl.Hints(regions=11))


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"capabilites": "rma"}, "Did you mean 'capabilities'"),
        ({"capabilities": "transfer"}, "Did you mean 'transfers'"),
        ({"capabilities": 3}, "takes words among rma"),
        ({"threading": "caller,concurrent"}, "takes one of"),
        ({"access": 16}, "takes words among local_write"),
        ({"regions": -1}, "whole number"),
        ({"regions": 10**5000}, "whole number"),
        ({"name": "a\x1b[0m"}, r"not 'a\\x1b"),
        ("rma", "a btl.Hints or a mapping"),
    ],
)
def test_a_bad_hint_names_the_cause(hints, message):
    with pytest.raises((TypeError, ValueError), match=message):
        btl.query(hints, transports=[])


@pytest.mark.parametrize(
    ("options", "status", "text"),
    [
        (
            ["--region-bytes", "2 GiB"],
            0,
            "rejected: region_bytes: supported 1,073,741,824; requested 2,147,483,648",
        ),
        (["--capabilities", "RMA"], 1, "rejected: capabilities: supported none; requested rma"),
        (["--progress", "atuo"], 2, "--progress: takes manual, auto, not 'atuo'. Did you mean 'auto'?"),
    ],
)
def test_mpool_info_shows_rejections(options, status, text):
    result = run(["mpool", "info", "uring,mlock", *options])
    assert result.returncode == status and text in result.stdout + result.stderr
