"""Images, and Arrow's and pandas' tables, come back as they were sent."""

import datetime as dt
import decimal
import io
import sys

import dateutil.tz
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from forging import malformed, received, tampered
from helpers import raises
from PIL import Image
from ways_in import fed, through_library

import podlink
from podlink import Code
from podlink._batch import exact, registry
from podlink._batch.arrays import map_arrays


def back(value):
    return through_library(value)[0]


def noise(mode, size=(5, 3)):
    nbytes = len(Image.new(mode, size).tobytes())
    return Image.frombytes(mode, size, np.random.default_rng(0).bytes(nbytes))


@pytest.mark.parametrize("size", [(5, 3), (0, 2)])
@pytest.mark.parametrize("mode", Image.MODES)
def test_an_image_of_every_mode(mode, size):
    sent = noise(mode, size)
    got = back(sent)
    assert got == sent and (got.mode, got.size, got.readonly) == (mode, size, 0)


def opened(image, form, **options):
    image.save(file := io.BytesIO(), form, **options)
    return Image.open(file)


def with_alpha_in_its_palette():
    image = noise("P")
    image.putpalette(np.random.default_rng(1).bytes(1024), "RGBA")
    return image


@pytest.mark.parametrize(
    "make",
    [
        with_alpha_in_its_palette,
        lambda: opened(with_alpha_in_its_palette(), "PNG"),
        lambda: opened(noise("RGB").quantize(4), "GIF", transparency=1),
        lambda: opened(noise("RGB").quantize(4), "BMP"),
        lambda: opened(noise("RGB"), "PNG", transparency=noise("RGB").getpixel((0, 0))),
        lambda: opened(noise("RGB"), "JPEG", dpi=(72, 72)),
        lambda: opened(noise("1"), "TIFF", dpi=(72, 72)),
    ],
)
def test_an_image_keeps_its_palette_transparency_and_info(make):
    got = fed(sent := make())
    assert (got.mode, got.format, got.info) == (sent.mode, sent.format, sent.info)
    assert got.getpalette(None) == sent.getpalette(None)
    assert got.convert("RGBA").tobytes() == sent.convert("RGBA").tobytes()


@pytest.mark.parametrize(
    "changes",
    [{"mode": "RGBA"}, {"mode": "PNG"}, {"pixels": np.zeros((1 << 30, 0, 3), np.uint8)}],
    ids=["bands", "mode", "size"],
)
def test_a_malformed_image_is_refused(changes):
    with malformed():
        tampered(noise("RGB"), **changes)


TABLE = pa.table(
    {
        "number": [1, None, 3],
        "text": ["a", "é", None],
        "lists": [[1.5], [], None],
        "struct": [{"a": 1}, None, {"a": None}],
        "category": pa.array(["x", "y", "x"]).dictionary_encode(),
        "time": pa.array([1, 2, 3], pa.timestamp("ns", "Europe/Paris")),
    },
    metadata={"source": "test"},
)
TENSORS = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12).reshape(3, 2, 2))


@pytest.mark.parametrize(
    "sent",
    [
        TABLE,
        TABLE[1:2],
        TABLE[:0],
        pa.concat_tables([TABLE, TABLE]),
        TABLE.append_column("tensor", TENSORS).append_column("category2", TABLE["category"]),
        TABLE.to_batches()[0],
        TABLE.to_batches()[0][:0],
        pa.chunked_array([pa.array([word]).dictionary_encode() for word in "ab"]),
        pa.chunked_array([], pa.int8()),
        *(column.chunk(0)[1:] for column in TABLE.columns),
        TENSORS,
    ],
    ids=lambda value: type(value).__name__,
)
def test_arrow(sent):
    got = back(sent)
    assert type(got) is type(sent) and got.equals(sent)
    if hasattr(sent, "schema"):
        assert got.schema.equals(sent.schema, check_metadata=True)


def test_an_arrow_array_that_is_a_tensor_arrives_as_one_unless_sent_exactly():
    assert back(pa.array([1, 2])).tolist() == [1, 2] and type(back(pa.array([1]))) is np.ndarray
    assert back(exact(pa.array([1, 2]))).equals(pa.array([1, 2]))


def test_a_table_is_read_in_place():
    sent = pa.table({"x": np.arange(1 << 16)})
    before = pa.total_allocated_bytes()
    got = back(sent)
    assert pa.total_allocated_bytes() - before < 1 << 16 and got.equals(sent)


def stream_of(table):
    with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


def test_malformed_arrow_is_refused():
    sound = stream_of(pa.table({"text": ["abc", "defg"]}))
    offsets = np.array([0, 3, 7], np.int32).tobytes()
    wild = sound.replace(offsets, np.array([0, 1 << 30, 7], np.int32).tobytes())
    for data in wild, sound.replace(b"abc", b"\xff\xff\xff"), sound[:-20], b"":
        with malformed():
            received("pyarrow", "Table", np.frombuffer(data, np.uint8))


def test_mutated_arrow_gives_a_sound_table_or_an_error():
    seed = np.frombuffer(stream_of(TABLE.append_column("tensor", TENSORS)), np.uint8)
    random, refusals = np.random.default_rng(0), 0
    for _ in range(1000):
        mutant = seed.copy()
        mutant[random.integers(len(seed))] = random.integers(256)
        try:
            got = received("pyarrow", "Table", mutant)
        except podlink.Error:
            refusals += 1
        else:
            assert got.combine_chunks().num_rows == got.num_rows
    assert 0 < refusals < 1000


class Unpickling(pa.ExtensionType):
    calls = 0

    def __init__(self):
        super().__init__(pa.int64(), "test.unpickling")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        cls.calls += 1
        return cls()


@pytest.mark.parametrize(
    "nest",
    [
        lambda array: array,
        lambda array: pa.ListArray.from_arrays([0, 1], array),
        lambda array: pa.DictionaryArray.from_arrays([0], pa.StructArray.from_arrays([array], "a")),
    ],
)
def test_no_other_extension_type_is_shown_a_peers_bytes(nest, stack):
    pa.register_extension_type(Unpickling())
    stack.callback(pa.unregister_extension_type, "test.unpickling")
    table = pa.table({"x": nest(Unpickling().wrap_array(pa.array([1])))})
    data, calls = np.frombuffer(stream_of(table), np.uint8), Unpickling.calls
    with raises(Code.INVALID_ARGUMENT, "test.unpickling.*storage type"):
        back(table)
    with malformed("test.unpickling"):
        received("pyarrow", "Table", data)
    assert Unpickling.calls == calls


TIMES = pd.date_range("2024-10-27", periods=3, freq="90min", tz="Europe/Paris", name="at")
COLUMNS = {
    "float": np.array([1, np.nan, 3], np.float32),
    "objects": pd.Series([1, "a", None], dtype=object),
    "text objects": pd.Series(["a", "b", "c"], dtype=object),
    "time objects": pd.Series([dt.datetime(2024, 1, 1)] * 3, dtype=object),
    "lists": pd.Series([[1], [2], [3]]),
    "arrays": pd.Series([np.ones(2)] * 3),
    "decimals": [decimal.Decimal("1.0"), pd.NA, pd.NaT],
    "text": ["a", None, "c"],
    **{
        dtype: pd.array([1, None, 0], dtype)
        for dtype in ("Int8", "UInt64", "Float32", "boolean", "int16[pyarrow]")
    },
    **{dtype: pd.array(["a", None, ""], dtype) for dtype in ("string[python]", "string[pyarrow]")},
    "category": pd.Categorical(["b", None, "a"], ["z", "b", "a"], ordered=True),
    "bins": pd.cut([1, 5, 9], 2),
    "zoned": TIMES.array,
    "offset": pd.to_datetime(["2024-01-01 00:00+02:00", None, None]).array,
    "naive": np.array([1, "NaT", 3], "M8[s]"),
    "spans": pd.to_timedelta([1, None, 3], "ms"),
    "months": pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M").array,
    "intervals": pd.interval_range(0, 3, closed="left").array,
    "sparse": pd.arrays.SparseArray([0, 0, 2]),
    "sparse text": pd.arrays.SparseArray(np.array(["a", np.nan, "b"], object)),
    "sparse nan": pd.arrays.SparseArray([np.nan, 1, np.nan], kind="block"),
}
FRAME = pd.DataFrame(COLUMNS)


@pytest.mark.parametrize("name", COLUMNS)
def test_a_series_and_an_index_of_every_dtype(name):
    sent = FRAME[name].set_axis(TIMES)
    pd.testing.assert_series_equal(back(sent), sent, check_exact=True, check_index_type=True)
    if name != "arrays":
        pd.testing.assert_index_equal(back(pd.Index(sent)), pd.Index(sent), exact=True)


@pytest.mark.parametrize(
    "sent",
    [
        FRAME,
        FRAME[:0],
        FRAME[[]],
        FRAME.iloc[[2, 2, 0]],
        FRAME[::-2],
        FRAME.set_index(["category", "zoned", "text"]),
        FRAME[["float", "float"]],
        pd.DataFrame(np.eye(2), columns=pd.MultiIndex.from_tuples([("a", 1), ("a", 2)])),
        pd.DataFrame(np.eye(2), pd.timedelta_range(0, periods=2, freq="h")),
        pd.DataFrame(),
    ],
)
def test_a_frame(sent):
    sent.attrs = {"source": "test"}
    got = fed(sent)
    options = {"check_index_type": True, "check_column_type": True}
    pd.testing.assert_frame_equal(got, sent, check_exact=True, **options)
    assert got.attrs == sent.attrs


@pytest.mark.parametrize(
    "freq", [pd.DateOffset(months=1), pd.offsets.CustomBusinessDay(holidays=["2024-01-02"])]
)
def test_a_frequency_with_no_name_is_refused(freq):
    with raises(Code.INVALID_ARGUMENT, "set its freq to None"):
        back(pd.date_range("2024", periods=3, freq=freq))


def test_a_received_frame_can_be_changed():
    got = back(FRAME)
    got.loc[0, ["float", "Int8", "category"]] = 7, 7, "z"
    assert got.loc[0, ["float", "Int8", "category"]].tolist() == [7, 7, "z"]


def test_a_long_column_of_objects():
    sent = pd.Series([dt.date(2024, 1, 1), None, np.nan, "a"] * 5000, dtype=object)
    pd.testing.assert_series_equal(back(sent), sent)


@pytest.mark.parametrize(
    "sent",
    [
        *TIMES[1:],
        pd.Timestamp(1),
        pd.Timedelta(1),
        pd.Period("2024Q1"),
        pd.Interval(1, 2),
        pd.NA,
        pd.NaT,
        dt.datetime(2024, 1, 1, tzinfo=dateutil.tz.tzutc()),
        dt.datetime(2024, 1, 1, tzinfo=dateutil.tz.tzoffset("east", 60)),
    ],
    ids=str,
)
def test_a_scalar(sent):
    assert repr(through_library(sent, [sent] * 9)) == repr([sent, [sent] * 9])


@pytest.mark.parametrize(
    ("value", "changes"),
    [
        (FRAME["category"].array, {"codes": np.array([3], np.int8)}),
        (FRAME["Int8"].array, {"mask": np.zeros(9, bool)}),
        (FRAME[["float"]], {"index": pd.RangeIndex(9)}),
        (FRAME[["float"]], {"columns": pd.RangeIndex(9)}),
        (FRAME["float"], {"index": pd.RangeIndex(9)}),
        (pd.MultiIndex.from_arrays([[1]]), {"codes": [np.array([5])]}),
        (pd.Series([{}]), {"index": pd.Index(["__array_interface__"])}),
    ],
    ids=["codes", "mask", "rows", "columns", "series", "levels", "interface"],
)
def test_malformed_pandas_is_refused(value, changes):
    with malformed():
        tampered(value, **changes)


def test_images_and_tables_are_left_whole():
    batch = [noise("RGB"), TABLE, FRAME, FRAME["float"]]
    assert list(map(id, map_arrays(batch, pytest.fail))) == list(map(id, batch))


@pytest.mark.parametrize(
    ("value", "module"), [(noise("L"), "PIL.Image"), (TABLE, "pyarrow")], ids=["PIL", "Arrow"]
)
def test_a_library_that_is_not_loaded_is_named(value, module, monkeypatch):
    kind = registry.kind_of(type(value))
    note = kind.split(value, False)
    monkeypatch.delitem(sys.modules, module)
    with raises(Code.FAILED_PRECONDITION, f"has not imported {module}; import it"):
        received(kind.name, *note)
