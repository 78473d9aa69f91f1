"""podlink serve gives a file's true contents, or a message with the true cause."""

import os
import resource
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from test_cli import _scratch, ending, read, run, served, started  # noqa: F401

import podlink
from podlink import _demo_task
from podlink._files import arrays as files
from podlink._files import stored
from podlink._files.arrays import ArrayFile

# ruff: noqa: F811 (the fixtures above)

X = np.arange(100 * 6, dtype=np.float32).reshape(100, 2, 3)
LARGE = (4100, 8192)  # of float32: more than is served from memory, or read ahead


def replace(name, array):
    np.save("new.npy", array)
    os.replace("new.npy", name)


@pytest.mark.parametrize("options", [[], ["--shuffle"]], ids=["in order", "shuffled"])
@pytest.mark.parametrize(
    "change",
    [
        lambda: np.save("large.npy", np.full(LARGE, 2, "f4")),
        lambda: np.save("large.npy", np.full((16, LARGE[1]), 2, "f4")),
        lambda: os.truncate("large.npy", 0),
    ],
    ids=["same size", "smaller", "truncated"],
)
def test_a_large_file_that_is_saved_again_ends_the_feed(node, change, options):
    np.save("large.npy", np.ones(LARGE, "f4"))
    with started("serve", "large.npy", "--epochs", "9", *options) as server:
        reader = read(node, server)
        next(reader)
        change()
        with pytest.raises(podlink.Error, match="'large.npy' was changed while"):
            for batch in reader:
                assert (batch == 1).all()
        code, _, errors = ending(server)
    assert (code, "was changed while" in errors) == (1, True)


def test_a_large_file_that_is_replaced_is_served_as_it_was(node):
    np.save("large.npy", np.ones(LARGE, "f4"))
    with started("serve", "large.npy", "--epochs", "2") as server:
        replace("large.npy", X)
        assert sum(int(batch.sum()) for batch in read(node, server)) == 2 * np.prod(LARGE)


@pytest.mark.parametrize(("name", "save"), [("x.npy", np.save), ("x.npz", np.savez)])
def test_a_file_in_memory_may_be_saved_again(node, name, save):
    save(name, np.ones((4096, 1024), "f4"))
    with started("serve", name, "--epochs", "4", "--batch-size", "4096") as server:
        save(name, X)
        batches = [b["arr_0"] if isinstance(b, dict) else b for b in read(node, server)]
    assert [int(batch.sum()) for batch in batches] == [4096 * 1024] * 4


@pytest.mark.parametrize("name", ["x.npy", "xy.npz"])
def test_a_file_that_is_saved_during_the_load_is_not_called_damaged(name):
    file = ArrayFile(name)
    os.truncate(name, 200)
    with pytest.raises(podlink.Error, match="was changed while"):
        file.load(file.names)


def test_a_file_need_not_fit_in_memory(node):
    rows = np.lib.format.open_memmap("sparse.npy", "w+", ">f4", (1 << 16, 1 << 15))
    rows[-1] = 7
    del rows
    limit = lambda: resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))  # noqa: E731
    with started("serve", "sparse.npy", "--shard", "16383/16384", preexec_fn=limit) as server:
        [batch] = read(node, server)
    assert batch[:, -1].tolist() == [0, 0, 0, 7]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<i4", ">i8"])
@pytest.mark.parametrize(
    "rows",
    [slice(5, 37), slice(19_990, 20_022), slice(1, 90, 3), [3, 1, 2, 0], [19_999, 0, 7000]],
    ids=str,
)
def test_rows_are_read_from_the_disk(order, dtype, rows):
    array = np.arange(20_000 * 6).reshape(-1, 2, 3).astype(dtype, order=order)
    np.save("a.npy", array)
    left = ArrayFile("a.npy").open(["data"])["data"]
    got = left[rows if isinstance(rows, slice) else np.array(rows)]
    assert isinstance(left, stored.StoredArray)
    assert (got.dtype, got.tolist()) == (dtype[1:], array[rows].tolist())


def test_a_shuffled_shard_has_only_its_own_samples(node):
    batches = served(node, "xy.npz", "--shard", "1/3", "--shuffle")
    assert sorted(np.concatenate([batch["y"] for batch in batches])) == list(range(1, 100, 3))


def save_in_turn(file, *arrays):
    for array in arrays:
        np.save(file, array)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("chunks.npy", "it holds several arrays, saved one after another, of shapes (100, 2, 3)"),
        ("large.npy", "it holds several arrays"),
        ("chunks.npz", "its array 'x' holds several arrays"),
        ("pickled.npz", "leave it out with --arrays x"),
        ("pickled.npz --arrays x,meta", "its array 'meta' holds Python objects"),
        ("short.npy", "cut short: it lacks 8 bytes"),
        ("header.npy", "its header has 16777216 bytes, but the limit is"),
        ("future.npy", "version 4"),
        ("flipped.npz", "Bad CRC"),
    ],
)
def test_a_file_that_cannot_be_served_gets_the_true_cause(run, name, message):
    with open("chunks.npy", "wb") as chunks, open("large.npy", "wb") as large:
        save_in_turn(chunks, X, X)
        save_in_turn(large, np.zeros(LARGE, "f4") if "large" in name else X, X)
    with zipfile.ZipFile("chunks.npz", "w") as archive, archive.open("x.npy", "w") as member:
        save_in_turn(member, X, X)
    np.savez("pickled.npz", x=X, meta={"a": 1})
    Path("short.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    Path("header.npy").write_bytes(b"\x93NUMPY\2\0\0\0\0\1")
    Path("future.npy").write_bytes(b"\x93NUMPY\4\0")
    Path("flipped.npz").write_bytes(Path("xy.npz").read_bytes().replace(X[99].tobytes(), b"?" * 24))
    code, _, errors = run("serve", *name.split())
    assert code == 2
    assert message in errors


def test_a_pickled_entry_may_be_left_out(node, capsys):
    np.savez("pickled.npz", meta={"a": 1}, x=X)
    [batch] = served(node, "pickled.npz", "--arrays", "x", "--batch-size", "100")
    np.testing.assert_array_equal(batch["x"], X)
    np.testing.assert_array_equal(_demo_task.dataset_from("pickled.npz").samples, X)
    assert "'meta' holds Python objects, and is left out" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize(
    "dtype",
    [
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e5m2,
        [("a", ml_dtypes.bfloat16, (2,)), ("mask", "?")],
        np.dtype([("a", "u1"), ("größe€", "f8")], align=True),
        [(f"column_{i}", "f4") for i in range(4000)],
    ],
    ids=["bfloat16", "float8", "mask field", "padded", "wide"],
)
def test_unusual_types_are_served_as_they_were_saved(node, dtype):
    array = np.arange(5).astype(dtype)
    np.save("a.npy", array)
    np.savez("a.npz", a=array)
    for got in (served(node, "a.npy")[0], files.load_arrays("a.npz")["a"]):
        assert got.dtype == array.dtype
        assert (np.asarray(got) == array).all()


def test_the_demo_takes_bfloat16():
    np.save("a.npy", X[:9].astype(ml_dtypes.bfloat16))
    np.testing.assert_array_equal(_demo_task.dataset_from("a.npy").samples, X[:9])


def test_a_type_that_the_file_does_not_name_is_served_as_bytes_with_a_warning(node):
    np.save("a.npy", np.arange(4).astype(ml_dtypes.float8_e4m3fn))
    with started("serve", "a.npy") as server:
        [batch] = read(node, server)
        assert "its dtype is raw bytes" in ending(server)[2]
    assert batch.view(ml_dtypes.float8_e4m3fn).tolist() == [0, 1, 2, 3]


def test_bytes_after_the_array_get_a_warning(capsys):
    Path("a.npy").write_bytes(Path("x.npy").read_bytes() + X[0].tobytes())
    np.testing.assert_array_equal(files.load_arrays("a.npy")["data"], X)
    assert "ends with 24 bytes" in capsys.readouterr().err


def test_a_header_from_python_2():
    Path("a.npy").write_bytes(Path("x.npy").read_bytes().replace(b"100, 2, 3)", b"100L,2L,3)"))
    np.testing.assert_array_equal(files.load_arrays("a.npy")["data"], X)


@pytest.mark.parametrize("name", ["x.npy", "xy.npz"])
def test_a_mutated_file_gives_arrays_or_an_error(name):
    seed, rng, refusals = Path(name).read_bytes(), np.random.default_rng(0), 0
    for at in rng.integers(-150, 200, 300):
        mutant = bytearray(seed)
        mutant[at] = rng.choice(list(b"\0\xff9-(['O"))
        Path("mutant").write_bytes(mutant)
        try:
            files.load_arrays("mutant")
        except podlink.Error:
            refusals += 1
    assert 0 < refusals < 300


PIPELINE = """
class Sampler:
    epoch = None
    def set_epoch(self, epoch): self.epoch = epoch
class Loader:
    def __init__(self, length): self.sampler, self.length = Sampler(), length
    def __len__(self): return self.length
    def __iter__(self): return iter([self.sampler.epoch])
def whole(): return Loader(1)
def short(): return Loader(2)
kept = Loader(1)
"""


@pytest.mark.parametrize("source", ["pipeline.py:whole", "pipeline.py:kept"])
def test_a_loader_is_told_the_epoch(node, source):
    Path("pipeline.py").write_text(PIPELINE)
    assert served(node, source, "--epochs", "3") == [0, 1, 2]


def test_a_loader_that_ends_early_is_an_error(node):
    Path("pipeline.py").write_text(PIPELINE)
    with started("serve", "pipeline.py:short") as server:
        with pytest.raises(podlink.Error, match="length 2 ended after 1"):
            list(read(node, server))
        assert ending(server)[0] == 1
