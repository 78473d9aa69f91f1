"""The benchmark's arithmetic, its jobs, its reading of traces, and its comparison of two trees."""

import gzip
import importlib

import numpy as np
import pytest
from helpers import ROOT

LINES = '{"timestamp": 0, "input_length": 6758}\n{"input_length": 12, "hash_ids": [0, 1]}\n'


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests" / "bench")
    return importlib.import_module


def test_a_ratio_is_taken_within_each_turn_against_the_best_rival(load):
    harness = load("harness")
    turns = {"ours": [4, 8, 12], "slow": [1, 1, 1], "fast": [2, 8, 6]}
    samples = {name: list(map(harness.Sample, values)) for name, values in turns.items()}
    targets = [harness.Target("ours", ["slow", "fast", "absent"], at_least=2.5)]
    row = harness.summarize("work", "GB/s", samples, [*targets, harness.Target("ours", "absent")])
    assert [(r.against, r.value, r.met) for r in row.ratios] == [("fast", 2, False)]
    assert "2.00x fast (≥ 2.5: **missed**)" in load("report").line(row)
    assert harness.summarize("work", "ms", samples, targets).ratios[0].against == "slow"


def test_a_comparison_times_each_tree_only_on_its_own_library(load, tmp_path, monkeypatch):
    monkeypatch.delenv("PODLINK_LIBRARY", raising=False)
    compare = load("compare")
    (work,) = [work for work in compare.works() if work[0] == "Call, 4 MiB in and out, shm"]
    (ratio,) = compare.measure({"new": compare.ROOT, "old": compare.ROOT}, 1, *work).ratios
    assert (ratio.of, ratio.against, ratio.at_most) == ("new", "old", 1.11)
    with pytest.raises(RuntimeError, match=f"should run the library of {tmp_path}"):
        compare.measure({"new": compare.ROOT, "empty": tmp_path}, 1, *work)


def test_half_the_heads_are_the_runs_that_numpy_selects(load):
    layers = load("kv.layers")
    job = layers.HalfHeads(layers.HEAD_BYTES, layers.TENSORS * 3 * layers.PAGE_TOKENS, seed=1)
    runs = np.arange(layers.POOL_BYTES // layers.HEAD_BYTES)
    wide, narrow = (runs.reshape(layers.TENSORS, -1, layers.PAGE_TOKENS, heads) for heads in (2, 1))
    (far, near), (source, destination) = job.pages(), job.lists()
    assert len(source) == job.count
    assert np.array_equal(source, wide[:, far, :, 1:].ravel())
    assert np.array_equal(destination, narrow[:, near].ravel())


@pytest.mark.parametrize(
    ("suite", "only", "contenders"),
    [
        ("kv_slices", "tcp", {"podlink tcp", "podlink tcp, whole blocks"}),
        ("mooncake", "16 tokens", {"podlink.mooncake shm", "podlink.mooncake tcp"}),
    ],
)
def test_a_suite_checks_podlinks_bytes_and_says_why_a_peer_is_absent(load, suite, only, contenders):
    settings = load("harness").Settings(quick=True, only=only, exposed="no network namespace")
    (row,) = load(f"suite_{suite}").run(settings)
    assert set(row.figures) == contenders
    assert "did not run" in row.notes[0]


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        LINES.encode("utf-16"),
        gzip.compress(LINES.encode()),
        b'[\n {\n  "input_length": 6758.0\n },\n {"inputLength": "12", "note": "\xe9"}\n]',
        b"# a comment\n" + LINES.encode(),
    ],
)
def test_a_trace_is_read_however_it_was_saved(load, tmp_path, data):
    (tmp_path / "trace").write_bytes(data)
    assert load("kv.trace").request_lengths(tmp_path / "trace") == [6758, 12]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "no request"),
        (LINES + '{"input_length": 5', "line 3: this is not JSON"),
        (LINES + '{"tokens": 5}', "line 3: the request has no 'input_length'"),
        ('{"input_length": "6.758"}', "line 1: input_length is '6.758'"),
        ('{"input_length": -1}', "whole number"),
        ('{"input_length": true}', "whole number"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(load, tmp_path, text, complaint):
    trace = load("kv.trace")
    (tmp_path / "trace").write_text(text)
    with pytest.raises(trace.TraceError, match=complaint):
        trace.request_lengths(tmp_path / "trace")
