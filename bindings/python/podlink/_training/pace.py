"""The figures that say why training is slow, in one form for feeds and data sets."""

import dataclasses
from collections.abc import Iterator
from typing import Any

# For each kind: its key in a node's statistics, and those of a served one's and a worker's count.
_KINDS = {"feed": ("feeds", "produced", "taken"), "dataset": ("datasets", "made", "batches")}


@dataclasses.dataclass
class Worker:
    """A worker as one of its readers sees it."""

    state: str
    batches: int
    batches_per_second: float
    source_seconds: float | None  # a feed's reader is not told


@dataclasses.dataclass
class Reading:
    kind: str
    name: str
    id: int
    batches: int
    wait_seconds: float
    elapsed_seconds: float
    wait_share: float
    workers: dict[str, Worker]  # by address


@dataclasses.dataclass
class Serving:
    kind: str
    name: str
    id: int
    batches: int
    source_seconds: float


def _entries(stats: dict[str, Any], key: str, side: str) -> list[dict[str, Any]]:
    """A node of an earlier release has no data sets, and does not time its feeds."""
    return [entry for entry in stats.get(key, {}).get(side) or [] if "id" in entry]


def readings(stats: dict[str, Any]) -> Iterator[Reading]:
    for kind, (key, _, count) in _KINDS.items():
        for reader in _entries(stats, key, "readers"):
            workers = {
                w["address"]: Worker(
                    w["state"], w[count], w["batches_per_second"], w.get("source_seconds")
                )
                for w in reader["workers"] or []
                if w["state"] != "delegating"
            }
            times = reader["wait_seconds"], reader["elapsed_seconds"], reader["wait_share"]
            yield Reading(kind, reader["name"], reader["id"], reader["taken"], *times, workers)


def servings(stats: dict[str, Any]) -> Iterator[Serving]:
    for kind, (key, count, _) in _KINDS.items():
        for served in _entries(stats, key, "served"):
            yield Serving(
                kind, served["name"], served["id"], served[count], served["source_seconds"]
            )
