"""Stats and metrics."""

import threading
import urllib.request

import numpy
import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

import mpool.prometheus
from memory import FAKE, simulated, touch
from support import PAGE, MiB, run_python

LABEL = 'a "page" \\ é'


def registry_of(runtime):
    registry = prometheus_client.CollectorRegistry(auto_describe=True)
    registry.register(mpool.prometheus.Collector(runtime))
    return registry


def test_a_scrape_over_loopback_has_every_figure(start):
    runtime = start(simulated("a"), simulated("b"), cache="manual")
    for _ in range(3):
        touch(runtime.pool("a:0"), FAKE, PAGE)
    server, thread = prometheus_client.start_http_server(0, "127.0.0.1", registry_of(runtime))
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with (
            runtime.alloc(100, label=LABEL),
            opener.open(f"http://127.0.0.1:{server.server_port}", timeout=10) as reply,
        ):
            families, stats = list(text_string_to_metric_families(reply.read().decode())), runtime.stats()
    finally:
        server.shutdown(), server.server_close(), thread.join()
    by_name = {family.name: family for family in families}
    for name, value in stats.items():
        family = by_name[f"mpool_{name.replace('total_', 'cumulative_')}"]
        assert sum(sample.value for sample in family.samples) == value, name
    pinned = [(each.labels, each.value) for each in by_name["mpool_pinned_bytes"].samples]
    assert ({"pool": "b:0", "state": "held", "label": LABEL}, 100) in pinned
    assert sum(value for _, value in pinned) == stats.registered_bytes
    hits, blocks = by_name["mpool_hits"], by_name["mpool_blocks"]
    assert (hits.type, blocks.type) == ("counter", "gauge")
    assert {each.labels["pool"]: each.value for each in hits.samples} == {"a:0": 2, "b:0": 0}
    assert {each.labels["pool"]: each.value for each in blocks.samples} == {"runtime": 1, "a:0": 0, "b:0": 0}


def test_a_collector_outlives_its_runtime(start, sim):
    runtime = start(sim)
    registry = registry_of(runtime)
    runtime.alloc(1).free()
    runtime.finalize()
    assert registry.get_sample_value("mpool_registered_bytes", {"pool": "sim:0"}) == 0


def test_a_collector_needs_a_runtime_and_its_extra(start, sim):
    with pytest.raises(TypeError, match=r"needs an mpool\.Runtime"):
        mpool.prometheus.Collector(start(sim).pool())
    result = run_python("import sys; sys.modules['prometheus_client'] = None; import mpool.prometheus")
    assert "mpool-leakcheck[prometheus]" in result.stderr.splitlines()[-1]


def test_reading_figures_calls_no_device_and_changes_no_figure(start):
    sim = simulated(threading="caller")
    runtime = start(sim, cache="manual", pool_spare_bytes=0)
    pool, registry = runtime.pool(), registry_of(runtime)
    block = pool.alloc(MiB)
    registration = pool.register_range(block.address, PAGE)
    block.free()
    registration.release()  # The chunk can go now, at the program's next call.
    calls, seen = len(sim.calls), []

    def read():
        seen.extend(
            [runtime.stats(), pool.stats(), runtime.inventory(), list(registry.collect()), runtime.stats()]
        )

    reader = threading.Thread(target=read)
    reader.start(), reader.join()
    assert (len(sim.calls), seen[0].registered_bytes, seen[0]) == (calls, MiB, seen[-1])
    pool.progress()
    assert runtime.stats().registered_bytes == 0


@pytest.mark.parametrize(
    ("traits", "settings", "is_raw", "expected"),
    [
        ({}, {"monitor": "off"}, False, 3),
        ({}, {"cache": "owner"}, True, 3),
        ({"keep_idle": False}, {"cache": "manual"}, True, 3),
        ({"by_address": True}, {}, True, 3),
        ({}, {"cache": "owner"}, False, 0),
        ({}, {"cache": "manual"}, True, 0),
        ({}, {"cache": "held"}, False, 0),
        ({}, {"cache": "off"}, False, 0),
    ],
)
def test_uncacheable_counts_misses_that_the_mode_would_have_kept(start, traits, settings, is_raw, expected):
    pool, array = start(simulated(**traits), **settings).pool(), numpy.zeros(PAGE, "u1")
    for _ in range(3):
        (pool.register_range(array.ctypes.data, PAGE) if is_raw else pool.register(array)).release()
    assert pool.stats().uncacheable == expected
