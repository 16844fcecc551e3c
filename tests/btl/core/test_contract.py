from pathlib import Path

import pytest

import btl
from btl._spi import check_traits, parse_memory, take_close_callbacks
from btl._transports.mlock.device import MlockDevice
from btl._transports.ofi.device import OfiDevice
from btl._transports.ucx import UcxDevice
from btl._transports.uring.device import UringDevice
from btl._transports.verbs import VerbsDevice
from support import PAGE, run_python


def test_importing_btl_loads_no_transport_and_nothing_slow():
    result = run_python("""
        import sys
        before = set(sys.modules)
        import btl
        print(*set(sys.modules) - before)
        btl.select("uring,mlock")
        assert "importlib.metadata" not in sys.modules
    """)
    assert result.returncode == 0, result.stderr
    assert not {
        "btl._transports.uring",
        "btl._transports.mlock",
        "btl._transports.ofi",
        "btl._transports.simulated",
        "ctypes",
        "inspect",
        "mpool",
        "leakcheck",
    } & set(result.stdout.split())


def test_the_header_is_in_the_package():
    assert "btl_component_v1" in Path(btl.get_include(), "btl.h").read_text()


def test_traits_set_without_init_are_normalised():
    class Card(btl.Device):
        memory, access, max_region_bytes = "cuda", 3, 2 * PAGE + 1

        def __init__(self):
            pass

    card = Card()
    check_traits(card)
    assert (card.name, card.active_ports, card.memory, card.max_region_bytes) == ("0", 1, ("cuda",), 2 * PAGE)
    assert card.access is btl.Access.LOCAL_WRITE | btl.Access.REMOTE_READ


@pytest.mark.parametrize(
    ("trait", "value"),
    [
        ("name", ""),
        ("name", "a\x1b[0m"),
        ("active_ports", -1),
        ("alignment", 3),
        ("alignment", 0),
        ("overlap", "no"),
        ("max_regions", 0),
        ("max_regions", True),
        ("max_region_bytes", 100),
        ("max_region_bytes", 1e9),
        ("access", 16),
        ("memory", ()),
        ("memory", "cuda:0"),
        ("threading", "safe"),
    ],
)
def test_an_invalid_trait_is_named(trait, value):
    with pytest.raises(ValueError, match=trait):
        btl.Device(**{trait: value})


@pytest.mark.parametrize(
    ("text", "normal"),
    [("host", "host"), ("cuda", "cuda:0"), ("cuda:007", "cuda:7"), ("cuda:4294967295", "cuda:4294967295")],
)
def test_a_kind_of_memory_has_one_normal_form(text, normal):
    assert parse_memory(text) == normal


@pytest.mark.parametrize(
    "text", ["gpu", "host:0", "cuda:", "cuda:-1", "cuda:²", "cuda:4294967296", "cuda:" + "9" * 5000, 0, None]
)
def test_any_other_memory_is_refused(text):
    with pytest.raises(ValueError, match="memory must be 'host' or 'cuda:N', not"):
        parse_memory(text)


def test_an_unknown_trait_gets_a_suggestion():
    with pytest.raises(TypeError, match="Did you mean 'overlap'"):
        btl.from_functions("mine", print, print, overlaps=False)


def test_close_callbacks_are_taken_once_newest_first():
    first, second = btl.Component(), btl.Component()
    first.on_close(print)
    first.on_close(repr)
    assert take_close_callbacks(second) == []
    assert take_close_callbacks(first) == [repr, print]
    assert take_close_callbacks(first) == []


def test_the_shipped_transports_add_only_the_documented_names():

    def added(thing, base):
        return {name for name in dir(thing) if name[0] != "_" and name != "name"} - set(dir(base))

    assert added(MlockDevice(), btl.Device) == set()
    assert added(btl.from_functions("f", id, id).open()[0], btl.Device) == set()
    assert added(UringDevice, btl.Device) == {"fileno", "read_fixed", "write_fixed"}
    assert added(OfiDevice, btl.Device) == {"domain", "fabric", "info"}
    assert added(UcxDevice, btl.Device) == {"context", "pack"}
    assert added(VerbsDevice, btl.Device) == {"context", "pd"}
    for component in btl.Ofi(), btl.Ucx(), btl.Verbs():
        assert added(component, btl.Component) == {"adopt"}
    assert added(btl.Endpoint, object) == {"close", "expose", "get", "put", "start_get", "start_put"}
