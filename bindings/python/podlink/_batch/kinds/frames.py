"""pandas' frames, series, indexes, arrays and scalars, through their public constructors."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from podlink._batch.kind import (
    Convert,
    Kind,
    check_names,
    derived_from,
    expect,
    library,
    one_of,
    whole,
)
from podlink._batch.kinds.times import describe_zone, rebuild_zone

_MASKED = ("BooleanArray", "FloatingArray", "IntegerArray")


def _values(labelled: Any) -> Any:
    """A series' or an index's array. Objects go as a list, in which each keeps its own type."""
    if not isinstance(labelled.dtype, np.dtype):
        return labelled.array
    array = labelled.to_numpy()
    return array.tolist() if array.dtype == object else array


def _array(values: Any) -> Any:
    return np.fromiter(values, object, len(values)) if type(values) is list else values


def _series(pd: Any, values: Any, **options: Any) -> Any:
    """With the dtype given, pandas does not guess another for objects."""
    array = _array(values)
    return pd.Series(array, dtype=array.dtype, copy=False, **options)


def _split_frame(frame: Any) -> dict[str, Any]:
    labels, columns = list(frame.columns), [_values(column) for _, column in frame.items()]
    named = set(map(type, labels)) == {str} and frame.columns.is_unique
    return {
        "data": dict(zip(labels, columns, strict=True)) if named else tuple(columns),
        "columns": frame.columns,
        "index": frame.index,
        "attrs": frame.attrs,
    }


def _join_frame(pd: Any, parts: Any) -> Any:
    data, index = parts["data"], expect(parts["index"], pd.Index)
    columns = [_series(pd, each) for each in (data.values() if type(data) is dict else data)]
    if any(len(column) != len(index) for column in columns):
        raise ValueError(f"a frame's columns do not all have its {len(index)} rows")
    frame = pd.DataFrame(dict(enumerate(columns)), index=pd.RangeIndex(len(index)), copy=False)
    frame.index, frame.columns, frame.attrs = index, parts["columns"], parts["attrs"]
    return frame


def _split_series(series: Any) -> dict[str, Any]:
    return {
        "values": _values(series),
        "index": series.index,
        "name": series.name,
        "attrs": series.attrs,
    }


def _join_series(pd: Any, parts: Any) -> Any:
    series = _series(pd, parts["values"], name=parts["name"])
    series.index, series.attrs = parts["index"], parts["attrs"]
    if series.dtype == object and "__array_interface__" in series.index:  # labels are attributes
        check_names("__array_interface__")
    return series


def _split_index(index: Any) -> dict[str, Any]:
    pd = sys.modules["pandas"]
    if isinstance(index, pd.MultiIndex):
        return {"levels": [*index.levels], "codes": [*index.codes], "names": [*index.names]}
    if isinstance(index, pd.RangeIndex):
        return {"range": (index.start, index.stop, index.step), "name": index.name}
    parts = {"values": _values(index), "name": index.name}
    if isinstance(index, (pd.DatetimeIndex, pd.TimedeltaIndex)) and index.freq is not None:
        if index.freqstr[0] == "<" or pd.tseries.frequencies.to_offset(index.freqstr) != index.freq:
            raise ValueError(f"its frequency, {index.freq}, has no name; set its freq to None")
        parts["freq"] = index.freqstr
    return parts


def _join_index(pd: Any, parts: Any) -> Any:
    if "levels" in parts:
        return pd.MultiIndex(parts["levels"], parts["codes"], names=parts["names"])
    if "range" in parts:
        return pd.RangeIndex(*parts["range"], name=parts["name"])
    array = _array(parts["values"])
    index = pd.Index(array, array.dtype, copy=False, name=parts["name"], tupleize_cols=False)
    return type(index)(index, freq=parts["freq"]) if "freq" in parts else index


def _split_categorical(array: Any) -> dict[str, Any]:
    return {"codes": array.codes, "categories": array.categories, "ordered": array.ordered}


def _join_categorical(pd: Any, parts: Any) -> Any:
    return pd.Categorical.from_codes(parts["codes"], parts["categories"], parts["ordered"])


def _split_masked(array: Any) -> dict[str, Any]:
    dtype = array.dtype.numpy_dtype
    return {"values": array.to_numpy(dtype, na_value=dtype.type(0)), "mask": array.isna()}


def _join_masked(pd: Any, parts: Any) -> Any:
    name = _MASKED["bf".find(parts["values"].dtype.kind)]
    return getattr(pd.arrays, name)(parts["values"], parts["mask"])


def _split_strings(array: Any) -> dict[str, Any]:
    dtype = array.dtype
    in_python = dtype.storage == "python"
    return {
        "values": array.to_numpy(object, na_value=None).tolist()
        if in_python
        else array.__arrow_array__(),
        "storage": dtype.storage,
        "nan": dtype.na_value is not sys.modules["pandas"].NA,
    }


def _join_strings(pd: Any, parts: Any) -> Any:
    values, storage = parts["values"], parts["storage"]
    options = {"na_value": np.nan} if parts["nan"] and storage != "pyarrow_numpy" else {}
    dtype = pd.StringDtype(storage, **options)
    return pd.array(_array(values), dtype) if storage == "python" else dtype.__from_arrow__(values)


def _split_times(array: Any) -> dict[str, Any]:
    in_utc = array if array.tz is None else array.tz_convert(None)
    return {"values": in_utc.to_numpy(), "zone": describe_zone(array.tz)}


def _in_zone(times: Any, zone: Any) -> Any:
    return times if zone is None else times.tz_localize("UTC").tz_convert(rebuild_zone(zone))


def _join_times(pd: Any, parts: Any) -> Any:
    return _in_zone(pd.DatetimeIndex(parts["values"], copy=False).array, parts["zone"])


def _join_periods(pd: Any, parts: Any) -> Any:
    return pd.arrays.PeriodArray(parts["ordinals"], dtype=pd.PeriodDtype(parts["freq"]))


def _split_interval(value: Any) -> dict[str, Any]:
    return {"left": value.left, "right": value.right, "closed": value.closed}


def _split_sparse(array: Any) -> dict[str, Any]:
    dense = np.asarray(array)  # which has a wider type if the fill value needs one
    return {
        "values": dense.tolist() if dense.dtype == object else dense,
        "subtype": np.empty(0, array.dtype.subtype),
        "fill_value": array.fill_value,
        "kind": array.kind,
    }


def _join_sparse(pd: Any, parts: Any) -> Any:
    dense = _array(parts["values"])
    dtype = pd.SparseDtype(parts["subtype"].dtype, parts["fill_value"])
    return pd.arrays.SparseArray(dense, kind=parts["kind"], dtype=dtype)


def _kind(name: str, matches: Callable[[type], bool], split: Convert, join: Any) -> Kind:
    name = f"pandas.{name}"
    return whole(name, matches, split, lambda parts: join(library("pandas", name), parts))


def _top(name: str, split: Convert, join: Any) -> Kind:
    return _kind(name, one_of("pandas", name), split, join)


def _of_arrays(name: str, split: Convert, join: Any) -> Kind:
    return _kind(name, one_of("pandas.arrays", name), split, join)


def _constant(name: str) -> Kind:
    def matches(cls: type) -> bool:
        return "pandas" in sys.modules and cls is type(getattr(sys.modules["pandas"], name, None))

    return _kind(name, matches, lambda _: None, lambda pd, _: getattr(pd, name))


KINDS = [
    _top("DataFrame", _split_frame, _join_frame),
    _top("Series", _split_series, _join_series),
    _kind("Index", derived_from("pandas", "Index"), _split_index, _join_index),
    _top("Categorical", _split_categorical, _join_categorical),
    _kind("MaskedArray", one_of("pandas.arrays", *_MASKED), _split_masked, _join_masked),
    _kind(
        "StringArray",
        derived_from("pandas.arrays", "StringArray", "ArrowStringArray"),
        _split_strings,
        _join_strings,
    ),
    _of_arrays(
        "ArrowExtensionArray",
        lambda array: array.__arrow_array__(),
        lambda pd, chunks: pd.arrays.ArrowExtensionArray(chunks),
    ),
    _of_arrays("DatetimeArray", _split_times, _join_times),
    _of_arrays(
        "PeriodArray",
        lambda array: {"ordinals": array.asi8, "freq": array.freqstr},
        _join_periods,
    ),
    _of_arrays(
        "IntervalArray",
        _split_interval,
        lambda pd, parts: pd.arrays.IntervalArray.from_arrays(**parts),
    ),
    _of_arrays("SparseArray", _split_sparse, _join_sparse),
    _top(
        "Timestamp",
        lambda time: {"value": time.asm8, "zone": describe_zone(time.tz)},
        lambda pd, parts: _in_zone(
            pd.Timestamp(expect(parts["value"], np.datetime64)), parts["zone"]
        ),
    ),
    _top("Timedelta", lambda span: span.asm8, lambda pd, span: pd.Timedelta(span)),
    _top(
        "Period",
        lambda period: {"ordinal": period.ordinal, "freq": period.freqstr},
        lambda pd, parts: pd.Period(ordinal=parts["ordinal"], freq=parts["freq"]),
    ),
    _top("Interval", _split_interval, lambda pd, parts: pd.Interval(**parts)),
    _constant("NA"),
    _constant("NaT"),
]
