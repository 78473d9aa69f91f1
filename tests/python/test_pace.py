"""Statistics, `podlink status` and Prometheus say why training is slow."""

import contextlib
import json
import re
import threading

import prometheus_client
import pytest
from helpers import TIMEOUT, eventually
from prometheus_client.parser import text_string_to_metric_families
from test_cli import run, status  # noqa: F401

import podlink
from podlink.cli._pace import pace
from podlink.prometheus import Collector

# ruff: noqa: F811 (the fixture above)


def scraper(*nodes):
    """Returns a function that gives the pace's series, by family, kind, name and worker."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(*nodes))

    def scrape():
        text = prometheus_client.generate_latest(registry).decode()
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        assert len({(s.name, *sorted(s.labels.items())) for s in samples}) == len(samples)
        return {
            (s.name, *filter(None, map(s.labels.get, ("kind", "name", "worker")))): s.value
            for s in samples
            if "kind" in s.labels
        }

    return scrape


@pytest.mark.parametrize("kind", ["feed", "dataset"])
def test_a_trainer_that_is_stuck_is_seen_waiting(run, node, stack, background, kind):
    gate, begun = threading.Event(), threading.Event()

    def batch(*_):
        begun.set()
        return gate.wait(TIMEOUT)

    trainer = stack.enter_context(podlink.Node())
    stack.callback(gate.set)
    if kind == "feed":
        node.serve("train", map(batch, range(3)))
        reader = trainer.read("train", node.address, connect_timeout=TIMEOUT)
    else:
        node.serve_dataset("train", batch, length=3)
        reader = trainer.dataset("train", [node.address])
    assert "has not asked for a batch yet" in status(run, trainer.address, "--interval", "0")
    batches = background(list, reader)
    assert begun.wait(TIMEOUT)
    eventually(lambda: reader.stats()["wait_share"] > 0.9)
    assert "train: the trainer WAITS FOR DATA" in status(run, trainer.address, "--interval", "0.1")
    eventually(lambda: "in its source 100%" in status(run, node.address, "--interval", "0.1"))

    gate.set()
    assert len(batches.result(TIMEOUT)) == 3
    series = scraper(node, trainer, node)()
    assert series["podlink_reader_wait_seconds_total", kind, "train"] > 0.2
    assert series["podlink_served_source_seconds_total", kind, "train"] > 0.2
    assert series["podlink_reader_batches_total", kind, "train"] == 3
    assert series["podlink_reader_worker_batches_total", kind, "train", node.address] >= 3
    assert series["podlink_reader_worker_batches_per_second", kind, "train", node.address] > 0


def test_a_python_source_is_not_timed_while_its_queue_is_full(node):
    feed = node.serve("train", iter(int, 1), prefetch_elements=2)
    eventually(lambda: feed.stats()["source_seconds"] == feed.stats()["source_seconds"] > 0)


def test_epochs_and_readers_of_one_name_share_a_series_that_only_rises(node):
    scrape, seen = scraper(node), []
    key = "podlink_reader_batches_total", "feed", "train"
    with contextlib.ExitStack() as newest:
        for name in ("train", "train/1", "train/2"):
            earlier = newest.pop_all()
            newest.enter_context(node.serve(name, range(4)))
            with node.read(name, node.address, connect_timeout=TIMEOUT) as reader:
                next(reader)
                seen.append(scrape())
            list(newest.enter_context(node.read(name, node.address, connect_timeout=TIMEOUT)))
            seen.append(scrape())
            earlier.close()
            seen.append(scrape())
    assert [series[key] for series in seen] == [1, 4, 4, 5, 8, 8, 9, 12, 12]
    assert all(series.keys() == seen[0].keys() for series in seen)
    assert scrape() == {}


def snapshot(kind, seconds, waited, **workers):
    """A trainer's statistics. Each worker has a count of batches, and a time in its source."""
    described = [
        {
            "address": address,
            "state": "reading",
            "batches_per_second": count / seconds,
            **(
                {"taken": count} if kind == "feeds" else {"batches": count, "source_seconds": spent}
            ),
        }
        for address, (count, spent) in workers.items()
    ]
    reader = {
        "id": 1,
        "name": "train",
        "taken": sum(count for count, _ in workers.values()),
        "wait_seconds": waited,
        "elapsed_seconds": seconds,
        "wait_share": waited / seconds,
        "workers": described,
    }
    return {"uptime_seconds": seconds, kind: {"served": [], "readers": [reader]}}


@pytest.mark.parametrize(
    ("kind", "waited", "a", "b", "verdict", "slow"),
    [
        ("feeds", 0.7, (40, 1), (10, 1), "WAITS FOR DATA 70% of the time (1% overall)", ["b"]),
        ("feeds", 0.7, (40, 1), (35, 1), "WAITS FOR DATA 70%", []),
        ("feeds", 0.7, (1, 1), (0, 1), "WAITS FOR DATA 70%", []),
        ("feeds", 0, (40, 1), (10, 1), "the workers keep up; it waits 0%", []),
        ("datasets", 0, (20, 0.9), (20, 0.1), "the workers keep up", ["a"]),
        ("datasets", 0.7, (40, 0.4), (10, 0.1), "WAITS FOR DATA", []),
        ("datasets", 0.7, (40, 0.4), (0, 0), "WAITS FOR DATA", ["b"]),
    ],
)
def test_status_judges_by_the_interval(kind, waited, a, b, verdict, slow):
    before = snapshot(kind, 99, 0, a=(1000, 10), b=(1000, 10))
    after = snapshot(kind, 100, waited, a=(1000 + a[0], 10 + a[1]), b=(1000 + b[0], 10 + b[1]))
    text = "\n".join(pace(before, after))
    assert verdict in text
    assert re.findall(r"(\w) +reading .* SLOW", text) == slow


def test_status_of_a_node_that_does_not_time_its_feeds(run, node, monkeypatch):
    feed = node.serve("train", range(3))
    with node.read("train", node.address):
        old = node.stats()
    del old["datasets"]
    new_keys = r'"(id|source_seconds|wait_\w+|elapsed_seconds|batches_per_second)":'
    old = json.loads(re.sub(new_keys, '"unknown":', json.dumps(old)))
    monkeypatch.setattr(podlink.Node, "remote_stats", lambda *_: old)
    output = status(run, node.address, "--interval", "0")
    assert re.search(rf"pace over .*: none\n.*{feed.name} +first come", output, re.DOTALL)
