import contextlib
import errno
import threading

import pytest

import btl
from support import PAGE, status_bytes


def request(page=1, count=1, access=btl.Access.LOCAL_WRITE, memory="host"):
    return btl.Request(page * PAGE, count * PAGE, access, memory)


def tear_down(component, devices):
    for device in devices:
        device.close()
    component.close()
    component.unload()


def test_the_books_outlive_a_clean_teardown():
    sim = btl.Simulated("openib")
    owned, orphaned = devices = sim.open()
    assert (owned.active_ports, orphaned.active_ports, sim.loaded) == (2, 0, True)
    key = orphaned.register(request())
    assert [(region.device, region.address, region.key) for region in sim.live] == [("hca1", PAGE, key)]
    orphaned.deregister(key)
    tear_down(sim, devices)
    assert [call[:4] for call in sim.calls] == [
        ("open", None, 0, 0),
        ("register", "hca1", PAGE, PAGE),
        ("deregister", "hca1", PAGE, PAGE),
        ("close", "hca0", 0, 0),
        ("close", "hca1", 0, 0),
        ("close", None, 0, 0),
        ("unload", None, 0, 0),
    ]
    assert {call.thread for call in sim.calls} == {threading.get_ident()}
    assert (sim.registers, sim.deregisters, sim.live, sim.violations, sim.loaded) == (1, 1, [], [], False)
    assert sim.open()[1].register(request()) != key


@pytest.mark.parametrize(
    ("misuse", "violation"),
    [
        (lambda sim, d: (d.close(), d.register(request())), "after close"),
        (lambda sim, d: (sim.close(), sim.close()), "after close"),
        (lambda sim, d: (tear_down(sim, [d]), d.register(request())), "after unload"),
        (lambda sim, d: (sim.after_fork(), d.register(request())), "after unload"),
        (lambda sim, d: sim.unload(), "unload before close"),
        (lambda sim, d: (key := d.register(request()), d.deregister(key), d.deregister(key)), "already"),
        (lambda sim, d: (d.register(request()), d.close(), sim.close()), "1 live regions"),
        (
            lambda sim, d: (d.register(request(1, 2)), d.register(request(3)), d.register(request(2))),
            "overlaps",
        ),
        (lambda sim, d: d.register(btl.Request(PAGE + 1, PAGE, 1)), "not aligned"),
        (lambda sim, d: d.register(request(1, 0)), "empty"),
        (lambda sim, d: d.register(request(1, 3)), "max_region_bytes"),
        (lambda sim, d: d.register(request(access=btl.Access.ALL)), "access"),
        (lambda sim, d: d.register(request(memory="cuda:0")), "memory"),
    ],
)
def test_each_misuse_is_one_violation(misuse, violation):
    sim = btl.Simulated("sim", {"d": 1}, overlap=False, max_region_bytes=2 * PAGE, access=1)
    with contextlib.suppress(btl.TransportError):
        misuse(sim, sim.open()[0])
    assert len(sim.violations) == 1 and violation in sim.violations[0]


@pytest.mark.parametrize(("level", "violations"), [("caller", 1), ("serialized", 1), ("concurrent", 0)])
def test_two_calls_at_once_need_a_concurrent_device(level, violations):
    sim = btl.Simulated("sim", threading=level)
    device = sim.open()[0]
    both_inside = threading.Barrier(2, timeout=10)
    sim.before_call = lambda call: both_inside.wait()
    thread = threading.Thread(target=device.register, args=[request()])
    thread.start()
    device.register(request())
    thread.join()
    assert (sim.registers, len(sim.violations)) == (2, violations)


def test_the_nth_call_fails_once():
    sim = btl.Simulated("sim")
    sim.fail(None, "open", "ENODEV")
    with pytest.raises(btl.UnavailableError):
        sim.open()
    first, second = devices = sim.open()
    first.deregister(first.register(request()))
    sim.fail("hca0", "register", errno.ENOMEM, nth=2)
    sim.fail("hca0", "deregister", errno.EIO)
    stuck = first.register(request())
    second.deregister(second.register(request()))
    with pytest.raises(btl.ExhaustedError):
        first.register(request())
    with pytest.raises(btl.TransportError, match="EIO"):
        first.deregister(stuck)
    first.deregister(first.register(request()))
    tear_down(sim, devices)
    assert ([region.key for region in sim.live], sim.violations) == ([stuck], [])


@pytest.mark.parametrize("fault", [("hca9", "register", 5), ("hca0", "reg", 5), ("hca0", "close", "EWHAT")])
def test_a_fault_that_could_never_fire_is_refused(fault):
    with pytest.raises(ValueError, match=r"hca9|'reg'|EWHAT"):
        btl.Simulated("sim").fail(*fault)


@pytest.mark.parametrize(
    ("cap", "status"), [({"max_regions": 1}, errno.ENOSPC), ({"capacity_bytes": PAGE}, errno.ENOMEM)]
)
def test_a_full_device_is_exhausted_and_the_log_is_bounded(cap, status):
    sim = btl.Simulated("sim", max_calls=2, **cap)
    device = sim.open()[0]
    key = device.register(request())
    with pytest.raises(btl.ExhaustedError) as caught:
        device.register(request(2))
    device.deregister(key)
    device.register(request(2))
    assert (caught.value.status, sim.violations) == (status, [])
    assert [call.name for call in sim.calls] == ["deregister", "register"]


def test_each_component_pins_through_a_backend_of_its_own(pages):
    start = status_bytes("VmLck")
    one, two = (btl.Simulated(name, backend="mlock", keep_idle=True, threading="caller") for name in "ab")
    ones, twos = one.open(), two.open()
    assert (ones[0].keep_idle, ones[0].threading) == (False, "caller")
    key = twos[1].register(pages.request(0, 3))
    tear_down(one, ones)
    assert status_bytes("VmLck") == start + 3 * PAGE
    twos[1].deregister(key)
    tear_down(two, twos)
    assert status_bytes("VmLck") == start


def test_a_use_by_address_needs_one_fresh_region_or_none():
    sim = btl.Simulated("cuda", {"0": 1}, by_address=True)
    (device,) = sim.open()
    assert (device.overlap, device.alignment) == (False, 1)
    first, second = (device.register(btl.Request(start, 100, btl.Access.ALL)) for start in (1001, 1101))
    assert (sim.use("0", 1050, 51).key, sim.use("0", 1201, 8), sim.violations) == (first, None, [])
    for address in (1000, 1100, 1200):
        with pytest.raises(btl.TransportError, match="has only a part"):
            sim.use("0", address, 2)
    sim.note_freed(1001, 100)
    with pytest.raises(btl.TransportError, match="is stale"):
        sim.use("0", 1001, 1)
    assert sim.use("0", 1101, 100).key == second
    device.deregister(first)
    again = device.register(btl.Request(1001, 50, btl.Access.ALL))
    assert (sim.use("0", 1001, 50).key, len(sim.violations)) == (again, 4)
    with pytest.raises(ValueError, match="no open device '1' with by_address"):
        sim.use("1", 1001, 1)


def test_hints_can_refuse_a_device_that_goes_by_address():
    sim = btl.Simulated("cuda", {"0": 1}, by_address=True)
    assert btl.query({"modes": ["no_overlap"]}, transports=[sim]) == []
    assert len(btl.query({"modes": ["no_overlap", "by_address"]}, transports=[sim])) == 1
