"""A collector for prometheus_client, which the extra `prometheus` installs."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from prometheus_client import Metric, registry
from prometheus_client.utils import floatToGoString

from podlink._training.epochs import without_epoch
from podlink._training.pace import Reading, Serving, readings, servings
from podlink.errors import Error
from podlink.node import Node

# A family's name and type, then the sample's suffix, labels and value.
_Sample = tuple[str, str, str, dict[str, str], float]
# A series, as its family's name and its labels.
_Series = tuple[str, tuple[tuple[str, str], ...]]


class Collector(registry.Collector):
    """Reports the metrics of some nodes, each labelled with its address, for as long as it is open.

    prometheus_client.REGISTRY.register(podlink.prometheus.Collector(node))
    """

    def __init__(self, *nodes: Node) -> None:
        self._paces = {node: _Pace() for node in nodes}
        self._lock = threading.Lock()  # a later scrape must not take in earlier statistics

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        with self._lock:
            nodes = list(self._samples())
        for node, samples in nodes:
            for name, kind, suffix, labels, value in samples:
                full = f"podlink_{name}"
                if full not in families:
                    families[full] = Metric(full, name.replace("_", " "), kind)
                families[full].add_sample(full + suffix, {"node": node, **labels}, value)
        return families.values()

    def _samples(self) -> Iterator[tuple[str, list[_Sample]]]:
        for node, pace in self._paces.items():
            with contextlib.suppress(Error):  # it is closed
                stats = node.stats()
                label = stats["address"] or f"cluster-{stats['cluster_id']}"
                yield label, [*_samples(stats), *pace.samples(stats)]


class _Pace:
    """The series of one node's feeds and data sets.

    Readers of one name share a series, as do the epochs of a feed. So that its counters do not fall
    when one of them closes, they keep that one's part for as long as the series has any other.
    """

    def __init__(self) -> None:
        self._parts: dict[_Series, dict[int, float]] = {}  # at the last scrape, by id
        self._totals: dict[_Series, float] = {}

    def samples(self, stats: dict[str, Any]) -> Iterator[_Sample]:
        parts: dict[_Series, dict[int, float]] = {}
        for each, name, labels, value in _figures(stats):
            subject = without_epoch(each.name) if each.kind == "feed" else each.name
            series = name, (("kind", each.kind), ("name", _printable(subject)), *labels.items())
            parts.setdefault(series, {})[each.id] = value
        totals = {}
        for series, values in parts.items():
            name, labels = series[0], dict(series[1])
            if name.endswith("_total"):
                earlier = self._parts.get(series, {})
                rises = (max(0, value - earlier.get(key, 0)) for key, value in values.items())
                totals[series] = self._totals.get(series, 0) + sum(rises)
                yield name.removesuffix("_total"), "counter", "_total", labels, totals[series]
            else:
                yield name, "gauge", "", labels, values[max(values)]  # that of the newest
        self._parts, self._totals = parts, totals


def _printable(name: str) -> str:
    """The client escapes line feeds, and no other control characters."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in name)


def _figures(
    stats: dict[str, Any],
) -> Iterator[tuple[Reading | Serving, str, dict[str, str], float]]:
    for served in servings(stats):
        yield served, "served_batches_total", {}, served.batches
        yield served, "served_source_seconds_total", {}, served.source_seconds
    for reader in readings(stats):
        yield reader, "reader_batches_total", {}, reader.batches
        yield reader, "reader_wait_seconds_total", {}, reader.wait_seconds
        yield reader, "reader_elapsed_seconds_total", {}, reader.elapsed_seconds
        yield reader, "reader_wait_share", {}, reader.wait_share
        for address, worker in reader.workers.items():
            labels = {"worker": address}
            yield reader, "reader_worker_batches_total", labels, worker.batches
            yield reader, "reader_worker_batches_per_second", labels, worker.batches_per_second
            if worker.source_seconds is not None:
                yield reader, "reader_worker_source_seconds_total", labels, worker.source_seconds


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
