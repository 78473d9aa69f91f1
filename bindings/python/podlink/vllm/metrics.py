"""Reports through vLLM: its log, its periodic line of statistics, and Prometheus."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.logger import init_logger

logger = init_logger("vllm.podlink")  # vLLM shows only the loggers under its own

_REASONS = ("pulled", "declined", "expired", "peer_died", "withdrawn")
# Each counter's help, and its label with the values that are shown from the start.
_COUNTERS: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "received_bytes": ("Bytes of KV cache that were loaded.", "", ("",)),
    "loads": ("Requests whose load has ended.", "outcome", ("succeeded", "failed")),
    "aborted_loads": ("Requests that were aborted during their load.", "", ("",)),
    "holds": ("Holds that were made, one for each request and rank.", "", ("",)),
    "holds_released": ("Holds that have ended.", "reason", _REASONS),
}
_HISTOGRAMS = {
    "load_seconds": "From the start of a rank's load to the step that found it complete.",
    "hold_seconds": "How long a rank held a request's blocks.",
}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Stats(KVConnectorStats):  # type: ignore[misc]
    """`data` has a number for each "counter" or "counter:label", and a list for each histogram."""

    def __init__(self, data: dict[str, Any] | None = None) -> None:
        self.data = data or {}

    def count(self, name: str, label: str = "", amount: int = 1) -> None:
        key = f"{name}:{label}" if label else name
        self.data[key] = self.data.get(key, 0) + amount

    def time(self, name: str, seconds: float) -> None:
        self.data.setdefault(name, []).append(seconds)

    def take(self) -> "Stats | None":
        if self.is_empty():
            return None
        taken = Stats(self.data)
        self.reset()
        return taken

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        # The log and Prometheus are given the same dict, so this changes neither it nor its lists.
        merged = dict(self.data)
        for key, value in other.data.items():
            merged[key] = merged[key] + value if key in merged else value
        self.data = merged
        return self

    def reduce(self) -> dict[str, int | float]:
        line: dict[str, int | float] = {}
        for key, value in sorted(self.data.items()):
            if key in _HISTOGRAMS:
                name = key.removesuffix("_seconds")
                line[f"mean_{name}_ms"] = round(1000 * sum(value) / len(value), 2)
                line[f"max_{name}_ms"] = round(1000 * max(value), 2)
            else:
                line[key.replace(":", "_")] = value
        return line


class Prometheus(KVConnectorPromMetrics):  # type: ignore[misc]
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics: dict[tuple[int, str], Any] = {}
        for name, (text, label, values) in _COUNTERS.items():
            labels = self._labelnames + [label] * bool(label)
            counter = self._counter_cls(f"vllm:podlink_{name}", text, labels)
            for value in values:
                self._add(f"{name}:{value}" if label else name, counter, [value] * bool(label))
        for name, text in _HISTOGRAMS.items():
            metric = f"vllm:podlink_{name}"
            self._add(
                name, self._histogram_cls(metric, text, self._labelnames, buckets=_BUCKETS), []
            )

    def _add(self, key: str, metric: Any, own_labels: list[str]) -> None:
        for engine, labels in self.per_engine_labelvalues.items():
            self._metrics[engine, key] = metric.labels(*labels, *own_labels)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, value in transfer_stats_data.items():
            metric = self._metrics[engine_idx, key]
            if key in _HISTOGRAMS:
                for seconds in value:
                    metric.observe(seconds)
            else:
                metric.inc(value)
