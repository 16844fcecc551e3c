import errno
import shutil
import signal
from pathlib import Path

import pytest

import btl
from driven import run_program
from support import PAGE, TESTS, compile_c, run_python, status_bytes

SOUND = {
    "DEVICE_SIZE": "sizeof(btl_device)",
    "DEVICE_NAME": '"d"',
    "FLAGS": "0",
    "LIST": "list",
    "SYMBOL": "btl_component_v1",
    "SIZE": "sizeof(btl_component)",
    "DEREG": "dereg",
}


def build(folder, **changes):
    macros = [f"-D{name}={value}" for name, value in (SOUND | changes).items()]
    return compile_c(
        TESTS / "btl/native/tiny.c", folder / "tiny.so", "-shared", "-fPIC", "-fvisibility=hidden", *macros
    )


def is_mapped(path):
    return str(path) in Path("/proc/self/maps").read_text()


@pytest.fixture
def library(openib_library, tmp_path):
    return shutil.copy(openib_library, tmp_path)


def test_the_library_is_mapped_only_from_open_to_unload(library, pages, tmp_path):
    log, locked = tmp_path / "log", status_bytes("VmLck")
    component = btl.from_library(library, options=f"log={log}")
    assert component.name == "openib"
    for _ in range(2):
        assert not is_mapped(library)
        owned, orphaned = component.open()
        assert [(d.name, d.active_ports) for d in (owned, orphaned)] == [("hca0", 2), ("hca1", 0)]
        key = orphaned.register(pages.request(0, 2))
        assert status_bytes("VmLck") == locked + 2 * PAGE
        orphaned.deregister(key)
        assert status_bytes("VmLck") == locked
        component.close()
        assert is_mapped(library)
        component.unload()
    region = f"hca1 {pages.address:#x} {2 * PAGE}"
    assert (
        log.read_text().splitlines()
        == ["open", f"reg {region}", f"dereg {region}", "close live=0", "unload"] * 2
    )


def test_a_call_after_unload_raises_where_the_raw_function_crashes(library):
    result = run_program(
        "call_after_unload",
        library,
    )
    assert result.stdout == "openib:hca0 is closed\n" * 2
    assert result.returncode == -signal.SIGSEGV


def test_two_components_share_one_library(library, pages):
    first, second = btl.from_library(library), btl.from_library(library, options="devices=x:1")
    first.open()
    (device,) = second.open()
    first.unload()
    first.unload()
    device.deregister(device.register(pages.request()))
    second.unload()
    assert not is_mapped(library)


@pytest.mark.parametrize(
    ("options", "message"),
    [("fail=open:19", "ENODEV"), ("alignment=3", "power of two"), ("devices=a:1,a:1", "same name")],
)
def test_a_failed_open_unmaps(library, options, message):
    with pytest.raises(btl.UnavailableError, match=message):
        btl.from_library(library, options=options).open()
    assert not is_mapped(library)


def test_failures_carry_the_errno_and_a_failed_close_stays_mapped(library, pages):
    component = btl.from_library(library, options="fail=reg:12 fail=dereg:5 fail=close:16")
    device = component.open()[0]
    with pytest.raises(btl.ExhaustedError) as caught:
        device.register(pages.request())
    assert caught.value.status == errno.ENOMEM
    key = device.register(pages.request())
    with pytest.raises(btl.TransportError, match="EIO"):
        device.deregister(key)
    device.deregister(key)
    with pytest.raises(btl.TransportError, match="EBUSY"):
        component.close()
    component.unload()
    assert is_mapped(library)


def test_traits_come_from_the_struct(library):
    options = "flags=3 access=5 memory=3 alignment=64 max_region_bytes=128 max_regions=9"
    component = btl.from_library(library, options=options)
    device = component.open()[0]
    component.unload()
    assert (device.overlap, device.threading, device.access) == (False, "serialized", 5)
    assert device.memory == ("host", "cuda")
    assert (device.alignment, device.max_region_bytes, device.max_regions) == (64, 128, 9)


def test_after_fork_calls_nothing(library, tmp_path):
    component = btl.from_library(library, options=f"log={tmp_path}/log")
    component.open()
    component.after_fork()
    component.unload()
    assert (tmp_path / "log").read_text() == "open\n"


@pytest.mark.parametrize(
    ("size", "max_regions"), [("offsetof(btl_device,max_regions)", None), ("sizeof(device)", 7)]
)
def test_older_and_newer_structs_work(tmp_path, size, max_regions):
    component = btl.from_library(build(tmp_path, DEVICE_SIZE=size, SIZE=1000))
    (device,) = component.open()
    assert device.max_regions == max_regions
    assert device.register(btl.Request(PAGE, PAGE, btl.Access.REMOTE_WRITE, "cuda:3")) == btl.Key(1, 4, 203)
    component.unload()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"SYMBOL": "other"}, "does not export btl_component_v1"),
        ({"DEREG": 0}, "NULL for dereg"),
        ({"SIZE": 16}, "btl_component has struct_size 16"),
        ({"DEVICE_SIZE": 0}, "btl_device has struct_size 0"),
        ({"DEVICE_NAME": 0}, "no name"),
        ({"LIST": 0}, "no devices"),
    ],
)
def test_a_bad_library_is_explained_and_unmapped(tmp_path, change, message):
    library = build(tmp_path, **change)
    with pytest.raises(btl.UnavailableError, match=message):
        btl.from_library(library).open()
    assert not is_mapped(library)


def test_a_file_that_is_no_whole_library_is_explained(library, tmp_path):
    (tmp_path / "half.so").write_bytes(Path(library).read_bytes()[:5000])
    result = run_python("import btl; btl.from_library('half.so')", cwd=tmp_path)
    assert "cut short" in result.stderr
    (tmp_path / "text.so").write_text("text " * 100)
    with pytest.raises(btl.UnavailableError, match="ELF"):
        btl.from_library(tmp_path / "text.so")


def test_by_address_implies_no_overlap_and_any_alignment(tmp_path):
    component = btl.from_library(build(tmp_path, FLAGS="BTL_BY_ADDRESS"))
    (device,) = component.open()
    assert (device.by_address, device.overlap, device.alignment) == (True, False, 1)
    component.unload()
