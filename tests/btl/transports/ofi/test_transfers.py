"""Put and get between two processes. Checksums of the bytes that moved are the oracle."""

import errno
import os
import random
import secrets
import signal
import zlib

import pytest

from driven import Driven, Raised
from support import KiB, MiB, need_program, run

pytestmark = pytest.mark.extended

OPEN = """
ofi = btl.Ofi(providers=provider, domains=domain)
runtime = mpool.Runtime([ofi], report=None)
pool = runtime.pool()
endpoint = btl.Endpoint(pool)
"""
OFFER = (
    "memory = fresh(nbytes, seed); held = pool.register(memory, cache='off'); bytes(endpoint.expose(held))"
)
ACCEPT = "window = btl.Window.from_bytes(offer)"


def checksum(nbytes, seed=None):
    return zlib.crc32(bytes(nbytes) if seed is None else random.Random(seed).randbytes(nbytes))


def open_endpoints(provider, *processes, domain="lo"):
    for process in processes:
        process.start(OPEN, provider=provider, domain=domain)
    for process in processes:
        process.finish()


def offer(target, origin, nbytes=MiB, seed=None):
    origin(ACCEPT, offer=target(OFFER, nbytes=nbytes, seed=seed))


@pytest.fixture(scope="module", params=["system", "newest"])
def libfabric(libfabric, request):
    """Every process of a test loads the system's library, or the newest one."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "newest":
            patch.setenv("BTL_OFI_LIBRARY", request.getfixturevalue("newest_libfabric"))
        yield


@pytest.fixture(params=["tcp", "shm"])
def provider(request):
    return request.param


@pytest.fixture
def pair(here, there, provider):
    open_endpoints(provider, here, there)
    yield
    there.resume()
    for process in (here, there):
        assert process("runtime.finalize(); helpers()") == []


def exchange_while_remapping(here, there):
    nbytes = MiB + 5
    for process in (here, there):
        process("memory = fresh(nbytes)", nbytes=nbytes)
    windows = set()
    for seed in range(8):
        # Odd rounds keep the memory, and must hit. The others free it, or put new pages in its place.
        change = ["remap(memory)", "pass", "memory.close(); memory = fresh(nbytes)", "pass"][seed % 4]
        there(f"{change}; held = pool.register(memory)")
        windows.add(window := there("bytes(endpoint.expose(held))"))
        here(
            f"{change}; {ACCEPT}; memory[:] = random.Random(seed).randbytes(nbytes)", offer=window, seed=seed
        )
        here("endpoint.put(memory, window)")
        assert there("zlib.crc32(memory)") == checksum(nbytes, seed)
        there("memory[:] = random.Random(seed).randbytes(nbytes)", seed=100 + seed)
        assert here("endpoint.get(memory, window); zlib.crc32(memory)") == checksum(nbytes, 100 + seed)
        there("held.release()")
    assert len(windows) == 4
    assert there("stats = pool.stats(); stats.hits, stats.misses") == (4, 4)
    # The first put and the first get after each change need different access.
    assert here("stats = pool.stats(); stats.hits, stats.misses") == (8, 8)
    for process in (here, there):
        assert process("runtime.finalize().ok")


def test_data_arrives_while_buffers_are_freed_and_remapped(pair, here, there):
    exchange_while_remapping(here, there)


def test_api_1_18_is_asked_for_where_it_exists(pair, here):
    installed, asked = here("""
        from btl._transports.ofi import abi
        # In a fid_fabric, the version follows the table of calls.
        asked = c_uint32.from_address(pool.device.fabric + ctypes.sizeof(abi.fid_fabric)).value
        abi.LIBRARY.load().fi_version(), asked
    """)
    assert divmod(asked, 1 << 16) == min(divmod(installed, 1 << 16), (1, 18))


def test_the_same_works_between_two_network_namespaces(libfabric):
    unshare, nsenter, _ = map(need_program, ["unshare", "nsenter", "ip"])
    if (trial := run([unshare, "-rn", "ip", "link", "add", "type", "veth"])).returncode:
        pytest.skip(f"cannot make a namespace with a veth pair: {trial.stderr}")
    ip = "assert os.system(f'ip {words}') == 0"
    with Driven(unshare, "-rn", env={"FI_TCP_IFACE": "veth0"}) as here:
        own_network = "os.readlink('/proc/self/ns/net')"
        networks = {here(own_network)}
        same_user = (nsenter, "--user", "--preserve-credentials", f"--target={here.pid}")
        with Driven(*same_user, unshare, "-n", env={"FI_TCP_IFACE": "veth0"}) as there:
            assert there(own_network) not in networks
            here(ip, words=f"link add veth0 type veth peer name veth0 netns {there.pid}")
            for number, process in enumerate((here, there), 1):
                process(ip, words=f"address add 10.77.1.{number}/24 dev veth0")
                process(ip, words="link set veth0 up")
            for process in (here, there):
                process("until(lambda: 'state UP' in os.popen('ip link show veth0').read())")
            open_endpoints("tcp", here, there, domain="veth0")

            job = {"job": "namespaces", "secret": secrets.token_hex(), "host": "10.77.1.1"}
            here("server = btl.NameServer(ofi, **job)", job=job)
            there("btl.NameClient(**job).publish('address', endpoint._self.address)", job=job)
            assert bytes([10, 77, 1, 2]) in there("btl.NameClient(**job).lookup('address')")
            exchange_while_remapping(here, there)


@pytest.mark.parametrize(
    "revoke",
    [
        "held.release()",
        "held.release(); remap(memory); until(lambda: pool.progress() or not pool.stats().regions)",
    ],
    ids=["released", "remapped"],
)
def test_a_revoked_key_cannot_change_or_read_the_target(pair, here, there, provider, revoke):
    cache = "auto" if "remap" in revoke else "off"
    there("memory = fresh(MiB); held = pool.register(memory, cache=cache)", cache=cache)
    here(ACCEPT, offer=there("bytes(endpoint.expose(held))"))
    here("endpoint.put(bytes(8), window)")
    # Registered anew, so that only the key stands between the writer and the memory.
    there(f"{revoke}; held = pool.register(memory)")
    here("kept = fresh(MiB, 2)")
    for attempt in ("put(b'x' * 8, window", "put(fresh(MiB, 1), window", "get(kept, window"):
        with pytest.raises(Raised, match="revoked the key") as raised:
            here(f"endpoint.{attempt}, timeout=0.15)")
        assert provider == "tcp" or raised.value.status == errno.EKEYREVOKED
    assert there("zlib.crc32(memory)") == checksum(MiB)
    assert here("zlib.crc32(kept)") == checksum(MiB, 2)

    here(ACCEPT, offer=there("bytes(endpoint.expose(held))"))
    here("endpoint.put(fresh(MiB, 3), window)")
    assert there("zlib.crc32(memory)") == checksum(MiB, 3)


@pytest.mark.parametrize("provider", ["shm"])
@pytest.mark.parametrize("nbytes", [8, MiB])
def test_a_get_whose_key_is_revoked_on_the_way_is_no_success(pair, here, there, nbytes):
    offer(there, here, nbytes, seed=1)
    here("endpoint.get(bytearray(8), window)")
    there("resume = stop_serving()")
    here("transfer = endpoint.start_get(fresh(window.nbytes), window, timeout=1)")
    here("until(lambda: transfer._state.in_flight)")
    there("held.release(); resume()")
    with pytest.raises(Raised, match="revoked the key"):
        here("transfer.wait()")


def test_a_get_that_timed_out_never_lands_on_a_later_one(pair, here, there):
    offer(there, here, seed=1)
    here("memory, replica = fresh(MiB), pool.register(fresh(MiB, 2)); endpoint.get(bytearray(8), window)")
    here("other = btl.Endpoint(pool); nearby = other.expose(replica); endpoint.get(bytearray(8), nearby)")
    there.stop()
    with pytest.raises(Raised, match="may still arrive"):
        here("endpoint.get(memory, window, timeout=0.1)")
    with pytest.raises(Raised, match="did not start"):
        here("endpoint.get(memoryview(memory)[-8:], nearby, timeout=0.1)")
    assert here("endpoint.get(elsewhere := fresh(MiB), nearby); zlib.crc32(elsewhere)") == checksum(MiB, 2)
    here("retry = endpoint.start_get(memory, nearby)")
    there.resume()
    assert here("retry.wait(); replica.release(); zlib.crc32(memory)") == checksum(MiB, 2)


@pytest.mark.parametrize("ending", ["endpoint.close()", "pass"], ids=["closed", "left-open"])
def test_errors_and_teardown_import_nothing(pair, there, provider, ending):
    with Driven() as origin:
        open_endpoints(provider, origin)
        offer(there, origin)
        origin("endpoint.get(bytearray(8), window); sys.meta_path.clear()")
        there.stop()
        with pytest.raises(Raised, match="did not complete"):
            origin("endpoint.get(fresh(MiB), window, timeout=0.05)")
        assert origin(f"{ending}; len(runtime.finalize().errors)") == 0


def test_blocks_registrations_slices_and_segments(pair, here, there):
    there("block = runtime.alloc(MiB)")
    here(ACCEPT, offer=there("bytes(endpoint.expose(block))"))
    here("put_from_each_kind_of_source(pool, endpoint, window)")
    assert there("zlib.crc32(block.view())") == checksum(MiB, 1)
    there("block.free()")

    # Regions of 12 KiB there and of 20 KiB here, and at most 5,000 bytes an operation.
    capped = """
        assert runtime.finalize().ok
        (device,) = ofi.open()
        device.max_region_bytes, device.max_transfer_bytes = cap, 5000
        runtime = mpool.Runtime([ofi], report=None)
        pool = runtime.pool()
        endpoint = btl.Endpoint(pool)
    """
    here(capped, cap=20 * KiB)
    there(capped, cap=12 * KiB)
    there(
        "memory = memoryview(fresh(99_999))[999:]; held = pool.register(memory); assert len(held.segments) > 8"
    )
    here(ACCEPT, offer=there("bytes(endpoint.expose(held))"))
    here("endpoint.put(fresh(99_000, 2), window)")
    assert there("zlib.crc32(memory)") == checksum(99_000, 2)
    assert here("back = bytearray(99_000); endpoint.get(back, window); zlib.crc32(back)") == checksum(
        99_000, 2
    )


def test_threads_share_an_endpoint(pair, here, there):
    offer(there, here)
    here("put_from_four_threads(endpoint, window)")
    assert there("zlib.crc32(memory)") == checksum(MiB, 1)
    assert here("pool.flush(); pool.stats().regions") == 0


@pytest.mark.parametrize("kind", ["block", "registration"])
def test_a_transfer_holds_its_memory_past_a_timeout_until_it_completes(pair, here, there, kind):
    offer(there, here, seed=1)
    here("endpoint.get(bytearray(8), window); pool.flush()")
    there.stop()
    here(
        "transfer, address, is_alive = get_into_memory_that_is_given_up(kind, pool, endpoint, window)",
        kind=kind,
    )
    with pytest.raises(Raised, match=r"did not complete within 0\.1 s") as raised:
        here("transfer.wait()")
    assert raised.value.status == errno.ETIMEDOUT
    assert here("pool.flush(); transfer.done, transfer.uses_buffer, pool.stats().regions") == (True, True, 1)
    if kind == "block":
        here("with pool.alloc(MiB) as other: assert other.address != address")
    else:
        here("memory = is_alive(); assert memory is not None")
    there.resume()
    here("until(lambda: not transfer.uses_buffer)")
    if kind == "registration":
        assert here("zlib.crc32(memory)") == checksum(MiB, 1)
    here("until(lambda: pool.flush() or not pool.stats().regions)")


@pytest.mark.parametrize(
    "ending",
    [
        "endpoint.close()",
        "runtime.unload('ofi')",
        "runtime.finalize()",
        "with mpool.Runtime([ofi]): runtime.finalize(); assert transfer.done",
    ],
    ids=["close", "unload", "finalize", "finalize-while-shared"],
)
def test_closing_cancels_a_transfer_and_later_ones_are_refused(pair, here, there, provider, ending):
    offer(there, here, seed=1)
    here("endpoint.get(bytearray(8), window)")
    there.stop()
    here("""
        memory = fresh(MiB)
        transfer, is_alive = endpoint.start_get(memory, window), weakref.ref(memory)
        del memory
        until(lambda: transfer._state.in_flight)
    """)
    here(f"{ending}; pass")
    with pytest.raises(Raised, match="was cancelled"):
        here("transfer.wait()")
    with pytest.raises(Raised, match="is closed") as raised:
        here("endpoint.put(b'late', window)")
    assert (raised.value.kind, raised.value.status) == ("TransportError", errno.ENODEV)
    # Over shm it is the peer that copies, and it still will.
    assert here("gc.collect(); is_alive() is not None") == (provider == "shm")
    there.resume()
    assert here("endpoint.close(); report = runtime.finalize(); report.ok or str(report)") is True


def test_unloading_while_threads_transfer_gives_them_errors(pair, here, there):
    offer(there, here)
    errors = here("unload_while_threads_transfer(runtime, endpoint, window)")
    assert len(errors) == 3 and set(errors) <= {"TransportError", "TransportGoneError"}
    assert here("report = runtime.finalize(); report.ok or str(report)") is True


@pytest.mark.parametrize("provider", ["tcp"])
def test_a_region_that_is_unloaded_just_before_its_transfer_starts_is_never_used(pair, here, there):
    offer(there, here)
    with pytest.raises(Raised, match="being unloaded"):
        here("""
            other_user, submit = mpool.Runtime([ofi]), endpoint._engine.submit
            endpoint._engine.submit = lambda transfer: (runtime.unload("ofi"), submit(transfer))
            endpoint.put(b"late", window)
        """)
    assert here("other_user.finalize().ok") and there("zlib.crc32(memory)") == checksum(MiB)


@pytest.mark.parametrize("provider", ["shm"])
def test_a_provider_that_hangs_hangs_no_caller_and_stays_loaded(pair, there):
    with Driven() as origin:
        open_endpoints("shm", origin)
        offer(there, origin)
        with pytest.raises(Raised, match="did not complete"):
            origin("""
                from btl._transports.ofi import engine, lane, transfer
                engine._STOP_SECONDS = transfer._GRACE_SECONDS = 0.05
                lane.Lane.post = lambda *_: libc.sleep(3600)
                endpoint.put(b"stuck", window, timeout=0.05)
            """)
        report = origin("str(runtime.finalize())")
        assert "stuck inside libfabric" in report and "stays" in report


def test_a_dead_peer_gives_errors_and_spares_the_others(pair, here, there, provider):
    with Driven() as doomed:
        open_endpoints(provider, doomed)
        offer(doomed, here)
        here("endpoint.put(b'connect', window)")
        doomed.stop()
        here(
            "transfer = endpoint.start_put(fresh(MiB), window, timeout=600); until(lambda: transfer._state.in_flight)"
        )
        doomed.kill()
    with pytest.raises(Raised, match="failed") as raised:
        here("transfer.wait()")
    assert raised.value.kind == "TransportError" and not here("transfer.uses_buffer")
    here("transfer = endpoint.start_put(b'again', window, timeout=0.3)")
    offer(there, here)
    here("endpoint.put(fresh(MiB, 1), window)")
    assert there("zlib.crc32(memory)") == checksum(MiB, 1)
    with pytest.raises(Raised, match=r"has exited|may be gone"):
        here("transfer.wait()")
    assert here("runtime.finalize().ok")


def test_a_target_outlives_a_peer_that_gave_up_connecting(pair, here, there):
    offer(there, here)
    there.stop()
    with pytest.raises(Raised, match="did not complete"):
        here("endpoint.put(b'early', window, timeout=0.1)")
    here("endpoint.close(); endpoint = btl.Endpoint(pool)")
    there.resume()
    here("endpoint.put(fresh(MiB, 1), window)")
    assert there("zlib.crc32(memory)") == checksum(MiB, 1)


@pytest.mark.parametrize("provider", ["tcp"])
def test_ctrl_c_ends_a_wait_and_exit_does_not_hang(pair, there):
    with Driven() as origin:
        open_endpoints("tcp", origin)
        offer(there, origin)
        origin("endpoint.put(b'connect', window)")
        there.stop()
        with pytest.raises(Raised) as raised:
            origin("""
                signal.signal(signal.SIGALRM, signal.default_int_handler)
                transfer = endpoint.start_put(fresh(MiB), window, timeout=600)
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                transfer.wait()
            """)
        assert raised.value.kind == "KeyboardInterrupt" and origin("transfer.uses_buffer")
        assert origin.exit() == 0


def test_a_forked_child_cannot_use_or_disturb_the_endpoint(pair, here, there):
    offer(there, here)
    status = here("put_from_a_forked_child(runtime, endpoint, window)")
    assert status == 0
    here("endpoint.put(fresh(MiB, 1), window)")
    assert there("zlib.crc32(memory)") == checksum(MiB, 1)


@pytest.mark.parametrize("provider", ["shm"])
def test_bad_requests_name_their_cause_and_hold_nothing(pair, here, there):
    offer(there, here, nbytes=4096)
    here("readable = pool.register(bytes(8)); read_only = endpoint.expose(readable)")
    for call, kind, cause in [
        ("endpoint.put(bytes(4097), window)", "ValueError", "4097 bytes do not fit a window of 4096"),
        ("endpoint.put(b'', window)", "ValueError", "empty"),
        ("endpoint.put('text', window)", "TypeError", "cannot register a str"),
        ("endpoint.put(b'x', offer)", "TypeError", "Window.from_bytes"),
        ("endpoint.put(b'x', window, timeout=float('nan'))", "ValueError", "positive number of seconds"),
        ("endpoint.put(b'x', read_only)", "TransportError", "not registered for REMOTE_WRITE"),
        ("endpoint.get(bytes(8), window)", "RegistrationError", "read-only"),
        ("endpoint.get(readable, window)", "TransportError", "not registered for LOCAL_WRITE"),
        (
            "endpoint.put(b'x', btl.Window.from_bytes(offer.replace(b'shm', b'efa', 1)))",
            "ValueError",
            "on efa",
        ),
        ("endpoint.expose(bytearray(8))", "TypeError", "a registration or a block"),
        ("btl.Endpoint(runtime)", "TypeError", "a pool of the ofi transport"),
        ("readable.release(); endpoint.put(readable, window)", "InvalidReleaseError", "released"),
    ]:
        with pytest.raises(Raised, match=cause) as raised:
            here(call)
        assert raised.value.kind == kind
    assert here("pool.flush(); pool.stats().regions") == 0


@pytest.mark.parametrize("provider", ["shm"])
def test_a_signal_removes_shm_files_only_as_their_owner_dies(pair, there):
    with Driven() as target:
        open_endpoints("shm", target)
        files = "[name for name in os.listdir('/dev/shm') if name.startswith(f'{os.getpid()}:')]"
        (name,) = target(files)
        with pytest.raises(Raised, match="KeyboardInterrupt"):
            target("signal.raise_signal(signal.SIGINT)")
        assert target(files) == [name]
        status = target("terminate_a_forked_child()")
        assert (status, target(files)) == (signal.SIGTERM, [name])
        offer(target, there)
        there("endpoint.put(fresh(MiB, 1), window)")
        assert target("zlib.crc32(memory)") == checksum(MiB, 1)
        target.process.terminate()
        assert target.process.wait(30) == -signal.SIGTERM and name not in os.listdir("/dev/shm")


@pytest.mark.parametrize("provider", ["shm"])
def test_an_endpoint_outlasts_a_shortage_of_descriptors(pair, here, there):
    offer(there, here)
    here("put_with_no_descriptor_left(pool, endpoint, window)")
    assert there("zlib.crc32(memory)") == checksum(MiB, 1)


@pytest.mark.parametrize("provider", ["tcp"])
def test_a_start_cut_short_by_ctrl_c_leaves_other_transfers_their_regions(pair, here, there):
    offer(there, here)
    here("memory = fresh(MiB); held = pool.register(memory); endpoint.get(memory, window)")
    there.stop()
    assert here("interrupt_each_point_of_a_submit(endpoint, memory, held, window)")


@pytest.mark.parametrize("provider", ["tcp"])
@pytest.mark.parametrize("first", ["there", "here"], ids=["accepted", "connected"])
@pytest.mark.parametrize("kind", ["own", "adopted"])
def test_closing_while_a_get_has_half_arrived_spares_the_process_and_other_endpoints(
    pair, here, there, first, kind
):
    if kind == "adopted":
        here("""
            adopter = mpool.Runtime([btl.Ofi.adopt(pool.device.domain, info=pool.device.info)])
            pool, endpoint = adopter.pool(), btl.Endpoint(adopter.pool())
        """)
    if first == "there":
        offer(here, there)
        there("endpoint.put(b'connect', window)")
    there("memory = fresh(128 * MiB); memory[0] = 1; held = pool.register(memory)")
    here(ACCEPT, offer=there("bytes(endpoint.expose(held))"))
    here("other = btl.Endpoint(pool); other.get(bytearray(8), window)")
    here("transfers = stall_in_a_get(endpoint, window, pid)", pid=there.pid)
    here("endpoint.close()")
    for index in range(3):
        with pytest.raises(Raised, match="was cancelled"):
            here("transfers[index].wait()", index=index)
    assert not here("any(transfer.uses_buffer for transfer in transfers)")
    there.resume()
    assert here("other.get(back := bytearray(1), window); back[0]") == 1
    if kind == "adopted":
        here("adopter.finalize(); pass")


@pytest.mark.parametrize("provider", ["tcp"])
def test_endpoints_transfers_and_windows_as_values(pair, here, there):
    offer(there, here)
    assert here("len({window, btl.Window.from_bytes(bytes(window))})") == 1
    here("transfer = endpoint.start_put(fresh(MiB, 1), window); transfer.wait()")
    assert here("repr(transfer)").startswith("<btl.Transfer: ") and "put" in here("repr(transfer)")
    assert here("repr(endpoint) == f'<btl.Endpoint on {pool.name}>'")
    assert here("endpoint.close(); repr(endpoint)").endswith(", closed>")
