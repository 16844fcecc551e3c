"""Settings, selection and `mpool info`."""

import inspect

import pytest

import btl
import mpool
from leakcheck._spi import parse_size
from memory import FAKE, counting, simulated, touch
from mpool._base.settings import SETTINGS
from support import ROOT, MiB, run


@pytest.mark.parametrize(
    "text", ["4096", "4_096", " 4k ", "4K", "4 KiB", "4kb", "0x1000", "4096 bytes", "0.00390625 MiB"]
)
def test_sizes_as_people_write_them(text):
    assert parse_size(text) == 4096


@pytest.mark.parametrize("text", ["", "k", "-1", "1.5", "4,096", "4 kilo", "1e3", "9" * 5000])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize("value", [0.5, "0.5", "0.5s", " 500 MS"])
def test_times_as_people_write_them(value):
    assert SETTINGS["finalize_timeout"].convert(value) == 0.5


def test_an_argument_comes_before_the_environment(start, monkeypatch):
    monkeypatch.setenv("MPOOL_CACHE", " Manual")
    pools = [start(counting()).pool(), start(counting(), cache="held").pool()]
    assert [touch(pool, FAKE, 1) for pool in pools * 2] == [False, False, True, False]


def test_an_unknown_setting_is_refused_or_warned_of(start, monkeypatch):
    with pytest.raises(TypeError, match="Did you mean 'max_bytes'"):
        start(max_byte=1)
    monkeypatch.setenv("MPOOL_MAX_BYTE", "1")
    with pytest.warns(RuntimeWarning, match="MPOOL_MAX_BYTE is not a setting.*'max_bytes'"):
        start()


@pytest.mark.parametrize("value", ["many", -1, [], float("nan")])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_bad_value_is_named(start, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        start(**{name: value})


def test_a_bad_variable_is_named(start, monkeypatch):
    monkeypatch.setenv("MPOOL_MAX_BYTES", "lots")
    with pytest.raises(ValueError, match="MPOOL_MAX_BYTES must be a size"):
        start()


def test_num_callers(start):
    runtime = start(num_callers=2)
    for _ in range(2):  # The Python path, and then the native one.
        (lambda: runtime.alloc(1))()
    [leak] = runtime.finalize().leaks
    assert [frame.function for frame in leak.stack][1:] == [
        inspect.currentframe().f_code.co_name
    ] and leak.blocks == 2


def test_selection(uring):
    def names(transports):
        with mpool.Runtime(transports) as runtime:
            return [name for name in runtime.pools if name.startswith(("uring", "mlock", "sim"))]

    assert (names(None), names("mlock, uring"), names([])) == (["uring:0"], ["mlock:0", "uring:0"], [])
    assert names(["mlock", simulated()]) == ["mlock:0", "sim:0"]
    assert names("^" + ",".join(set(btl.names()) - {"mlock"})) == ["mlock:0"]
    with pytest.raises(btl.UnavailableError, match="Did you mean 'uring'"):
        names("urign")
    with mpool.Runtime() as runtime, pytest.raises(mpool.UnknownNameError, match="Did you mean 'uring:0'"):
        runtime.pool("uring")


def test_info(uring, monitor):
    result = run(["mpool", "info", "uring,mlock"], env={"MPOOL_MAX_BYTES": str(MiB)})
    for words in [
        "uring: available",
        "pool mlock:0: owned",
        "memlock limit",
        "monitor: available",
        "max_bytes             1 MiB",
    ]:
        assert words in result.stdout, result.stdout + result.stderr


def test_the_manual_has_every_setting_with_its_help():
    manual = (ROOT / "docs/runtime.md").read_text()
    assert [
        name
        for name, setting in SETTINGS.items()
        if f"| `{name}` |" not in manual or setting.help not in manual
    ] == []
