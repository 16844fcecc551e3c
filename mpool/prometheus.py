"""A runtime's figures as Prometheus metrics. It needs the `prometheus` extra."""

from collections import Counter
from collections.abc import Iterator

from mpool._api.runtime import Runtime
from mpool._api.stats import FIGURES

try:
    from prometheus_client import registry
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
except ImportError as error:
    raise ImportError(
        "mpool.prometheus needs prometheus-client: pip install 'mpool-leakcheck[prometheus]'"
    ) from error

__all__ = ["Collector"]


class Collector(registry.Collector):
    """A runtime's metrics, to be given to `prometheus_client.REGISTRY.register`.

    A scrape calls no transport, so it may come on any thread.
    """

    def __init__(self, runtime: Runtime) -> None:
        if not isinstance(runtime, Runtime):
            raise TypeError(f"a Collector needs an mpool.Runtime, not {runtime!r:.80}")
        self._runtime = runtime

    def collect(self) -> Iterator[Metric]:
        """Yields each figure of `stats()` by pool, and the pinned bytes by pool, state and label."""
        yield from self._figures()
        yield self._inventory()

    def _inventory(self) -> Metric:
        nbytes = Counter[tuple[str, str, str]]()
        for row in self._runtime.inventory():
            nbytes[row.pool, row.state, row.label] += row.nbytes
        family = GaugeMetricFamily(
            "mpool_pinned_bytes", "Registered bytes, by what keeps them", labels=["pool", "state", "label"]
        )
        for labels, value in nbytes.items():
            family.add_metric(labels, value)
        return family

    def _figures(self) -> Iterator[Metric]:
        by_pool = self._runtime._state.figures_by_pool()
        for name, figure in FIGURES.items():
            # A counter's samples end in _total, and it may not share the rest of its name with a gauge.
            metric = f"mpool_{name.replace('total_', 'cumulative_')}"
            kind = CounterMetricFamily if figure.only_grows else GaugeMetricFamily
            family = kind(metric, figure.meaning, labels=["pool"])
            for pool, figures in by_pool.items():
                if name in figures:
                    family.add_metric([pool], figures[name])
            yield family
