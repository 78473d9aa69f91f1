"""The files of `podlink serve`: .safetensors, several as one, their digest and the shuffle."""

import collections
import itertools
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from test_cli import X, Y, _scratch, run, served  # noqa: F401

import podlink
from podlink._dlpack import dtypes
from podlink._files import samples
from podlink._files.arrays import load_arrays
from podlink._files.samples import Samples
from podlink._files.shuffle import Shuffle

# ruff: noqa: F811 (the fixtures above)

TYPES = {
    "BOOL": "?",
    "U8": "u1",
    "I16": "i2",
    "I64": "i8",
    "F16": "f2",
    "F32": "f4",
    "C64": "c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


def write(path, header, data=b""):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def entry(kind, shape, first, last):
    return {"dtype": kind, "shape": shape, "data_offsets": [first, last]}


def save_tensors(path, **arrays):
    header, data = {"__metadata__": {"format": "np"}}, b""
    for name, array in arrays.items():
        [kind] = (kind for kind, dtype in TYPES.items() if array.dtype == dtype)
        header[name] = entry(kind, array.shape, len(data), len(data) + array.nbytes)
        data += array.tobytes()
    write(path, header, data)


def digest(*paths, arrays=None):
    return Samples(paths, arrays).digest(lambda _: None)


@pytest.fixture(params=["in memory", "on the disk"])
def _anywhere(request, monkeypatch):
    if request.param == "on the disk":
        monkeypatch.setattr(samples, "_LOADED_BYTES", 0)


def test_a_safetensors_file_is_served_in_its_types(node):
    arrays = {kind: (X % 7).astype(dtype) for kind, dtype in TYPES.items()}
    save_tensors("a.safetensors", **arrays, scale=np.array(2.5, "f4"), none=X[:, :0])
    batches = served(node, "a.safetensors")
    assert list(batches[0]) == sorted([*TYPES, "scale", "none"])
    assert (batches[3]["scale"], batches[3]["none"].shape) == (2.5, (4, 0, 3))
    for kind, array in arrays.items():
        got = np.concatenate([batch[kind] for batch in batches])
        assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.usefixtures("_anywhere")
@pytest.mark.parametrize("kind", ["BF16", "F8_E4M3"])
def test_a_worker_needs_no_ml_dtypes(node, monkeypatch, kind):
    array = X.astype(TYPES[kind])
    save_tensors("a.safetensors", x=array)
    with monkeypatch.context() as without:
        without.setattr(dtypes, "ml_dtype", lambda _: None)
        table = Samples(["a.safetensors"], None)
        with pytest.raises(podlink.Error, match="needs ml_dtypes"):
            load_arrays("a.safetensors")
    node.serve("f", [table.take(np.array([9, 2]))])
    got = next(node.read("f", node.address))["x"]
    assert (got.dtype, got.tobytes()) == (array.dtype, array[[9, 2]].tobytes())
    assert table.digest(lambda _: None) == digest("a.safetensors")


def test_a_header_whose_size_starts_like_a_zip_file():
    write("a", json.dumps({"y": entry("I64", [100], 0, 800)}).ljust(0x4B50), Y.tobytes())
    assert Path("a").read_bytes().startswith(b"PK")
    assert load_arrays("a")["y"].tolist() == Y.tolist()


FOUR = entry("U8", [4], 0, 4)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"x": entry("U8", [9], 0, 9)}, "cut short: it lacks 1 bytes"),
        ({"x": entry("F32", [4], 0, 8)}, "'x' has 8 bytes, but F32 of shape [4] takes 16"),
        ({"x": FOUR, "y": entry("U8", [4], 2, 6)}, "'y' starts at 2, and not at 4"),
        ({"x": entry("U8", [-8], 0, 8)}, "'x' is described as"),
        (f'{{"x": {json.dumps(FOUR)}, "x": {json.dumps(FOUR)}}}', "has 'x' twice"),
        ('{"x": ', "damaged or cut short"),
        ({"__metadata__": {}}, "holds no NumPy arrays"),
        ({"x": entry("F4", [16], 0, 8)}, "'x' has the type 'F4', which podlink does not know"),
        ({"x": FOUR, "y": entry("F4", [4, 2], 4, 8)}, "leave it out with --arrays x"),
    ],
)
def test_a_safetensors_file_that_cannot_be_served_gets_the_true_cause(run, header, message):
    write("a.safetensors", header, bytes(8))
    code, _, errors = run("serve", "a.safetensors")
    assert code == 2
    assert message in errors


def test_a_mutated_safetensors_file_gives_samples_or_an_error():
    save_tensors("a", x=X[:3], y=Y[:3])
    seed, refusals = Path("a").read_bytes(), 0
    for at, byte in itertools.product(range(len(seed) - 96), b'\0\xff9-"'):
        Path("mutant").write_bytes(seed[:at] + bytes([byte]) + seed[at + 1 :])
        try:
            assert Samples(["mutant"], None).take(slice(0, 3))
        except podlink.Error:
            refusals += 1
    assert 0 < refusals < 5 * (len(seed) - 96)


@pytest.mark.usefixtures("_anywhere")
def test_files_are_joined_whatever_their_format():
    save_tensors("0.safetensors", y=Y[:7], x=X[:7])
    np.savez("1.npz", x=X[:0], y=np.array([]))
    np.savez_compressed("2.npz", y=Y[7:8].astype(">i8"), x=np.asfortranarray(X[7:8]))
    save_tensors("3.safetensors", x=X[8:], y=Y[8:])
    paths = ["0.safetensors", "1.npz", "2.npz", "3.safetensors"]
    table = Samples(paths, None)
    for rows in (slice(0, 5), slice(5, 37), slice(1, 200, 3), np.array([99, 7, 0, 8, 6])):
        batch = table.take(rows)
        np.testing.assert_array_equal(batch["x"], X[rows], strict=True)
        np.testing.assert_array_equal(batch["y"], Y[rows], strict=True)
    assert digest(*paths) == digest("xy.npz")


def test_a_pattern_stands_for_its_files_and_no_string_is_cut(node):
    np.save("part-0.npy", ["a", "bb"])
    np.save("part-1.npy", ["longer"])
    [batch] = served(node, "part-*.npy")
    assert batch.tolist() == ["a", "bb", "longer"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("x.npy y.npy", "'y.npy' cannot follow 'x.npy': it has samples of int64 (), not samples"),
        ("xy.npz x.npy", "it has one array with no name, not the arrays ['x', 'y']"),
        ("xy.npz wide.npz", "'x' as samples of float64 (2, 3), not samples of float32 (2, 3)"),
        ("0.npz 1.npz", "the scalar 'part' is 0 in '0.npz' and 1 in '1.npz'"),
        ("empty.npy empty.npy", "none of the 2 files"),
        ("x.npy absent-*.npy", "'absent-*.npy': No such file"),
        ("x.npy pipeline:batches", "must be the only source"),
        ("pointer.safetensors", "git lfs pull"),
    ],
)
def test_files_that_cannot_be_joined(run, words, message):
    np.save("y.npy", Y)
    np.save("empty.npy", X[:0])
    np.savez("wide.npz", x=X.astype("f8"), y=Y)
    for part in range(2):
        np.savez(f"{part}.npz", x=X, part=part)
    Path("pointer.safetensors").write_text("version https://git-lfs.example/spec/v1\n")
    code, _, errors = run("serve", *words.split())
    assert code == 2
    assert message in errors


@pytest.mark.usefixtures("_anywhere")
def test_the_digest_follows_the_samples_and_not_their_storage(monkeypatch):
    monkeypatch.setattr(samples, "_DIGEST_BYTES", 1000)
    changed = X.copy()
    changed[57, 1, 2] += 1
    others = [changed, X[::-1], X[:99], X.view("i4"), X.reshape(100, 3, 2)]
    for number, array in enumerate([*others, np.asfortranarray(X.astype(">f4"))]):
        np.save(f"{number}.npy", array)
    assert len({digest(f"{number}.npy") for number in range(6)}) == 6
    assert digest("5.npy") == digest("x.npy") == "22ce8d336f11dee7", "checkpoints hold it"
    assert digest("xy.npz", arrays=["y", "x"]) != digest("xy.npz")


def test_padding_between_fields_is_not_in_the_digest():
    dtype = np.dtype([("a", "u1"), ("b", "f8")], align=True)
    for filler in (0, 255):
        array = np.full(4 * dtype.itemsize, filler, "u1").view(dtype)
        array["a"], array["b"] = 1, 2
        np.save(f"{filler}.npy", array)
    assert digest("0.npy") == digest("255.npy")


def order(length, batch_size, seed=0, epoch=0):
    shuffle = Shuffle(length, batch_size, seed)
    backwards = [shuffle.rows(epoch, i) for i in reversed(range(-(-length // batch_size)))]
    return np.concatenate(backwards[::-1]).tolist()


@pytest.mark.parametrize("length", [1, 2, 64, 65, 4097, 10_007])
def test_a_shuffle_has_each_row_once_in_an_order_that_batches_do_not_change(length):
    assert sorted(order(length, 7)) == list(range(length))
    assert order(length, 7) == order(length, 3000)


def test_the_order_is_that_of_every_release():
    assert order(10, 4, seed=3, epoch=2) == [4, 1, 6, 3, 2, 0, 7, 8, 9, 5]
    assert Shuffle(10**12, 2, 0).rows(10**6, 10**11).tolist() == [229024212719, 385638326387]


def test_a_shuffle_is_even():
    counts = collections.Counter(tuple(order(3, 3, *divmod(n, 12))) for n in range(120))
    assert len(counts) == 6
    assert max(counts.values()) < 3 * min(counts.values())
    rows = np.array(order(40_000, 100))
    for other in (np.arange(40_000), np.roll(rows, 1), np.roll(rows, 200), order(40_000, 100, 1)):
        assert abs(np.corrcoef(rows, other)[0, 1]) < 0.02
