"""Loading, adopting, leaking and closing. The verbs transport gets the same in tests/guest."""

import errno

import pytest

import btl
from driven import LOOPBACK, Driven, Raised, run_program
from support import run, run_python


@pytest.mark.parametrize("transport", ["ofi", "ucx"])
def test_it_conforms(libfabric, libucp, transport):
    result = run(["mpool", "conform", transport], env=LOOPBACK)
    assert result.returncode == 0 and f"{transport} conforms" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("transport", ["ofi", "ucx"])
def test_leaking_gives_a_report_and_no_abort(libfabric, libucp, transport):
    result = run_program("leak_on_a_fabric", transport, env=LOOPBACK)
    assert result.returncode == 0, result.stderr
    assert (
        "definitely lost: 3,000 bytes" in result.stderr and "still reachable: 70,000 bytes" in result.stderr
    )
    assert "stays loaded" not in result.stderr


def test_loading_leaves_signals_munmap_and_the_environment_alone(libfabric, libucp):
    state = """
        handled = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
        handled, ctypes.string_at(libc.munmap, 16), os.popen("env").read()
    """
    with Driven() as process:
        process("threading.Thread().start()")  # The C library takes two signals at the first thread.
        before = process(state)
        process("assert btl.query(transports='ofi,ucx')")
        assert process(state) == before


def test_probing_and_rejecting_by_name_load_no_library():
    result = run_program("probe_fabrics")
    assert result.returncode == 0, result.stderr
    assert "ofi name: supported ofi; requested mlock" in result.stdout


def test_absent_fabrics_are_explained_and_passed_over(tmp_path):
    (tmp_path / "junk.so").write_text("no library")
    absent = {f"BTL_{name}_LIBRARY": str(tmp_path / "missing.so") for name in ("OFI", "VERBS")}
    source = """
        import btl, mpool
        with mpool.Runtime("^uring") as runtime:
            print(list(runtime.pools))
        for offer in btl.query(rejected=True):
            print(offer.name, *offer.rejections)
    """
    result = run_python(source, env=absent | {"BTL_UCX_LIBRARY": str(tmp_path / "junk.so")})
    assert result.stdout.startswith("['mlock:0']\n"), result.stderr
    assert "ofi BTL_OFI_LIBRARY is" in result.stdout and "ucx cannot use" in result.stdout


def test_a_library_that_is_not_installed_names_its_package():
    from btl._transports.common.system_library import SystemLibrary

    library = SystemLibrary("libnowhere.so.9", package="libnowhere9", variable="BTL_NOWHERE", prototypes={})
    with pytest.raises(btl.UnavailableError, match=r"not installed.*libnowhere9.*BTL_NOWHERE"):
        library.load()


@pytest.mark.parametrize("component", ["btl.Ofi(providers='tcp')", "btl.Ucx()"])
def test_a_device_survives_misuse_and_closes_its_leftovers(here, libucp, component):
    here(f"""
        component, memory = {component}, fresh(4096)
        (device,) = component.open()
        request = btl.Request(address_of(memory), 4096, device.access)
        revoked, leftover = device.register(request), device.register(request)
        device.deregister(revoked)
    """)
    for call, status in [
        ("device.deregister(revoked)", errno.EINVAL),
        ("device.deregister(btl.Key(1, 2, 3))", errno.EINVAL),
        ("device.register(request._replace(memory='cuda:0'))", errno.ENOTSUP),
        ("component.close(); device.register(request)", errno.ENODEV),
        ("device.deregister(leftover)", errno.ENODEV),
    ]:
        with pytest.raises(Raised) as raised:
            here(call)
        assert (raised.value.kind, raised.value.status) == ("TransportError", status)


@pytest.mark.parametrize("provider", ["tcp", "shm"])
def test_an_adopted_domain_moves_data_and_stays_open(here, provider):
    here("owner, theirs, bare = adopt_a_domain(provider)", provider=provider)
    with pytest.raises(Raised, match="needs its `info`"):
        here("btl.Endpoint(bare.pool())")
    with pytest.raises(Raised, match="is not a fid_domain"):
        here("btl.Ofi.adopt(theirs.fabric)")
    assert here("bare.finalize().ok and owner.finalize().ok")


def test_closing_returns_every_descriptor_and_thread(here):
    first, second = (here("kept, *left = open_and_close_everything(); left") for _ in range(2))
    assert first == second and first[1] == []


def test_a_missing_provider_is_shown_beside_those_that_there_are(here):
    with pytest.raises(Raised, match=r"supported .*tcp/lo.*; requested tpc/any"):
        here("mpool.Runtime([btl.Ofi(providers='tpc')])")


@pytest.mark.parametrize("adopt", [btl.Ofi.adopt, btl.Ucx.adopt, btl.Verbs.adopt])
@pytest.mark.parametrize("pointer", [0, -8, 4097, 1 << 64, None, True, "0x1000"])
def test_what_cannot_be_a_pointer_is_refused(adopt, pointer):
    with pytest.raises((TypeError, ValueError), match="address"):
        adopt(pointer)
