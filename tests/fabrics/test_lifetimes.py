"""Loading, adopting, leaking and closing. The verbs transport gets the same in tests/guest."""

import errno

import pytest
from fabrics.driven import LOOPBACK, Driven, Raised

import btl
from support import run, run_python


@pytest.mark.parametrize("transport", ["ofi", "ucx"])
def test_it_conforms(libfabric, libucp, transport):
    result = run(["mpool", "conform", transport], env=LOOPBACK)
    assert result.returncode == 0 and f"{transport} conforms" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize("transport", ["ofi", "ucx"])
def test_leaking_gives_a_report_and_no_abort(libfabric, libucp, transport):
    source = """
        import btl, mpool, sys
        runtime = mpool.Runtime(sys.argv[1])
        runtime.alloc(3000)
        held = runtime.pool().register(bytearray(70_000))
        if sys.argv[1] == "ofi":
            endpoint = btl.Endpoint(runtime.pool())
    """
    result = run_python(source, transport, env=LOOPBACK)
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
    result = run_python(
        """
        import btl, mpool
        for offer in btl.query({"name": "mlock"}, rejected=True):
            print(offer.name, *offer.rejections)
        for name in "ofi", "ucx", "verbs":
            try:
                btl.find(name).probe()
            except btl.UnavailableError:
                pass
        mpool.Runtime(hints={"name": "mlock"}).finalize()
        maps = open("/proc/self/maps").read()
        assert not any(library in maps for library in ("libfabric", "libucp", "libibverbs"))
        """
    )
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
    from btl._system_library import SystemLibrary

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
    here("""
        owner = mpool.Runtime([btl.Ofi(providers=provider, domains="lo")])
        theirs, memory = owner.pool().device, fresh(4096)
        def put_to_self(pool, data):
            with btl.Endpoint(pool) as endpoint, pool.register(memory) as held:
                endpoint.put(data, endpoint.expose(held))
            assert memory[: len(data)] == data
        with mpool.Runtime([btl.Ofi.adopt(theirs.domain, info=theirs.info)], report=None) as runtime:
            put_to_self(runtime.pool(), b"adopted")
            runtime.alloc(100)
        put_to_self(owner.pool(), b"still open")
        bare = mpool.Runtime([btl.Ofi.adopt(ctypes.c_void_p(theirs.domain))])
        bare.pool().register(memory).release()
        """, provider=provider)  # fmt: skip
    with pytest.raises(Raised, match="needs its `info`"):
        here("btl.Endpoint(bare.pool())")
    with pytest.raises(Raised, match="is not a fid_domain"):
        here("btl.Ofi.adopt(theirs.fabric)")
    assert here("bare.finalize().ok and owner.finalize().ok")


def test_closing_returns_every_descriptor_and_thread(here):
    here("""
        def cycle():
            ofi = btl.Ofi(providers="tcp,shm", domains="lo")
            with mpool.Runtime([ofi]) as runtime:
                kept = [btl.Endpoint(pool) for pool in runtime.pools.values()]
                kept.append(btl.NameServer(ofi, "job", secret="s" * 16, port=0))
                assert len(helpers()) == 3
            return kept, len(os.listdir("/proc/self/fd")), helpers()
    """)
    first, second = (here("kept, *left = cycle(); left") for _ in range(2))
    assert first == second and first[1] == []


def test_a_missing_provider_is_shown_beside_those_that_there_are(here):
    with pytest.raises(Raised, match=r"supported .*tcp/lo.*; requested tpc/any"):
        here("mpool.Runtime([btl.Ofi(providers='tpc')])")


@pytest.mark.parametrize("adopt", [btl.Ofi.adopt, btl.Ucx.adopt, btl.Verbs.adopt])
@pytest.mark.parametrize("pointer", [0, -8, 4097, 1 << 64, None, True, "0x1000"])
def test_what_cannot_be_a_pointer_is_refused(adopt, pointer):
    with pytest.raises((TypeError, ValueError), match="address"):
        adopt(pointer)
