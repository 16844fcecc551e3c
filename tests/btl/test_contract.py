import enum
from pathlib import Path

import pytest

import btl
from btl._contract import check_traits, take_close_callbacks
from btl._mlock import MlockDevice
from btl._ofi.device import OfiDevice
from btl._spi import parse_memory
from btl._ucx import UcxDevice
from btl._uring import UringDevice
from btl._verbs import VerbsDevice
from support import PAGE, run_python

REQUEST = btl.Request(PAGE, PAGE, btl.Access.ALL)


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
        "btl._uring",
        "btl._mlock",
        "btl._simulated",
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


def test_functions_are_called_only_while_open():
    calls = []
    component = btl.from_functions(
        "mine", lambda r: r.nbytes, calls.append, close=lambda: calls.append("close")
    )
    for _ in range(2):
        (device,) = component.open()
        device.deregister(device.register(REQUEST))
        component.close()
        component.close()
        with pytest.raises(btl.TransportError, match="mine:0 is closed"):
            device.register(REQUEST)
    component.open()
    component.after_fork()
    component.close()
    assert calls == [PAGE, "close"] * 2


@pytest.mark.parametrize("name", ["", "a:b", "a,b", "^a", "a b", None])
def test_an_ambiguous_name_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        btl.from_functions(name, print, print)


class CudaError(enum.Enum):
    SUCCESS, OUT_OF_MEMORY = 0, 2


@pytest.mark.parametrize(
    ("returned", "kind", "status"),
    [
        (-7, btl.TransportError, -7),
        (2, btl.ExhaustedError, 2),
        ((CudaError.OUT_OF_MEMORY,), btl.ExhaustedError, 2),
        (None, btl.TransportError, None),
        (False, btl.TransportError, None),
    ],
)
def test_a_status_is_raised_as_returned(returned, kind, status):
    (device,) = btl.from_status_functions(
        "cuda", lambda *_: returned, lambda _: returned, exhausted=[2]
    ).open()
    for call, argument in (device.register, REQUEST), (device.deregister, PAGE):
        with pytest.raises(btl.TransportError) as caught:
            call(argument)
        assert (caught.type, caught.value.status) == (kind, status)


@pytest.mark.parametrize("success", [0, (CudaError.SUCCESS,)])
def test_status_functions_get_addresses_and_never_overlap(success):
    calls = []

    def record(*arguments):
        calls.append(arguments)
        return success

    (device,) = btl.from_status_functions("cuda", record, record).open()
    device.deregister(device.register(REQUEST))
    assert calls == [(PAGE, PAGE), (PAGE,)]
    assert not device.overlap
    with pytest.raises(ValueError, match="overlap"):
        btl.from_status_functions("cuda", record, record, overlap=True)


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
