"""A collector for prometheus_client, which the extra `prometheus` installs."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import Metric, registry
from prometheus_client.utils import floatToGoString

from podlink.errors import Error
from podlink.node import Node

# A family's name and type, then the sample's suffix, labels and value.
_Sample = tuple[str, str, str, dict[str, str], float]


class Collector(registry.Collector):
    """Reports the metrics of some nodes, each labelled with its address, for as long as it is open.

    prometheus_client.REGISTRY.register(podlink.prometheus.Collector(node))
    """

    def __init__(self, *nodes: Node) -> None:
        self._nodes = nodes

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for stats in self._stats():
            node = stats["address"] or f"cluster-{stats['cluster_id']}"
            for name, kind, suffix, labels, value in _samples(stats):
                full = f"podlink_{name}"
                if full not in families:
                    families[full] = Metric(full, name.replace("_", " "), kind)
                families[full].add_sample(full + suffix, {"node": node, **labels}, value)
        return families.values()

    def _stats(self) -> Iterator[dict[str, Any]]:
        for node in self._nodes:
            with contextlib.suppress(Error):  # it is closed
                yield node.stats()


def _samples(stats: dict[str, Any]) -> Iterator[_Sample]:
    yield "uptime_seconds", "gauge", "", {}, stats["uptime_seconds"]
    yield "process_mapped_bytes", "gauge", "", {}, stats["memory"]["mapped_bytes"]
    links = Counter((link["fabric"], link["state"]) for link in stats["links"])
    for (fabric, state), count in links.items():
        yield "links", "gauge", "", {"fabric": fabric, "state": state}, count
    for name, count in stats["metrics"]["counters"].items():
        yield name.removesuffix("_total"), "counter", "_total", {}, count
    for name, histogram in stats["metrics"]["histograms"].items():
        for bucket in histogram["buckets"]:
            bound = floatToGoString(bucket["le"])  # type: ignore[no-untyped-call]
            yield name, "histogram", "_bucket", {"le": bound}, bucket["count"]
        yield name, "histogram", "_bucket", {"le": "+Inf"}, histogram["count"]
        yield name, "histogram", "_count", {}, histogram["count"]
        yield name, "histogram", "_sum", {}, histogram["sum"]
