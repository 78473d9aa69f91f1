"""Everyday values, and SciPy's sparse matrices, come back as they were sent."""

import collections
import datetime as dt
import decimal
import fractions
import pathlib
import sys
import uuid
import zoneinfo

import numpy as np
import pytest
import scipy.sparse
from forging import malformed, received, tampered
from helpers import raises
from ways_in import through_library

from podlink import Code

PARIS = zoneinfo.ZoneInfo("Europe/Paris")
ODD = dt.timezone(dt.timedelta(hours=-3, microseconds=5), "odd")

VALUES = [
    pathlib.Path("/data/é\udcff.jpg"),
    pathlib.PurePosixPath(),
    pathlib.PureWindowsPath(r"C:\a"),
    dt.date.min,
    dt.datetime.max,
    dt.datetime(2024, 1, 1, fold=1),
    dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS),
    dt.datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
    dt.datetime(2024, 3, 31, 2, 30, tzinfo=PARIS),  # the clocks skipped it
    dt.datetime(1, 1, 1, tzinfo=dt.timezone.utc),
    dt.datetime(2024, 1, 1, tzinfo=ODD),
    dt.time(1, 2, 3, 4, PARIS, fold=1),
    dt.time(tzinfo=ODD),
    dt.timedelta.max,
    dt.timedelta(microseconds=-1),
    decimal.Decimal("-0.100"),
    decimal.Decimal("1e-999"),
    fractions.Fraction(-(10**30), 3),
    uuid.UUID(int=5),
    range(9, 2**70, 3),
    slice(None, -1, 2),
    set(),
    {1, 2},
    frozenset([(1, "a")]),
    collections.deque([1, "a"], 5),
    {("user", "rates", "item"): 1, None: 2, 1.5: 3, True: 4, dt.date.max: 5},
]


@pytest.mark.parametrize("value", VALUES, ids=ascii)
def test_a_value_alone_and_among_many(value):
    sent = [value, [None, *[value] * 20], [1, *[value] * 20]]
    got = through_library(*sent)
    assert (got, repr(got)) == (sent, repr(sent))


def test_a_list_of_times_in_several_zones():
    sent = [value for value in VALUES if type(value) is dt.datetime] * 3
    assert repr(through_library(sent)[0]) == repr(sent)


def test_more_paths_than_a_batch_has_tensors():
    sent = [pathlib.Path(f"{i}.jpg") for i in range(70_000)]
    assert through_library(sent) == [sent]


def test_a_zone_with_no_name_is_refused():
    zone = type("Zone", (dt.tzinfo,), {})()
    with raises(Code.INVALID_ARGUMENT, "its time zone, a .*Zone"):
        through_library(dt.time(tzinfo=zone))


def test_a_peers_zone_names_no_file_and_imports_nothing(monkeypatch):
    monkeypatch.delitem(sys.modules, "tzdata", raising=False)
    with malformed("not a time zone"):
        received("time", [["zoneinfo", "../../etc/passwd"], 0], "01:00")
    with raises(Code.FAILED_PRECONDITION, "Mars/Olympus.*import tzdata"):
        received("time", [["zoneinfo", "Mars/Olympus"], 0], "01:00")
    assert "tzdata" not in sys.modules


def test_a_time_keeps_its_instant_where_the_rules_of_its_zone_differ():
    got = received("datetime", [["zoneinfo", "Europe/Paris"], 0], "2024-01-01T12:00+05:00")
    assert (got.tzinfo, got.hour) == (PARIS, 8)


DENSE = np.array([[0, 1.5, 0, 0], [2, 0, 0, 3]], np.float32)


@pytest.mark.parametrize("interface", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "bsr", "coo", "dia", "lil", "dok"])
def test_scipys_sparse_forms(form, interface):
    cls = getattr(scipy.sparse, f"{form}_{interface}")
    for dense in DENSE, DENSE * 0:
        [got] = through_library(cls(dense))
        assert (type(got), got.dtype, got.toarray().tolist()) == (cls, dense.dtype, dense.tolist())


@pytest.mark.parametrize(
    ("form", "changes"),
    [
        ("csr", {"indices": np.array([1, 0, 4])}),
        ("csr", {"indices": np.array([1, -1, 3])}),
        ("csr", {"indptr": np.array([0, 9, 3])}),
        ("csr", {"indptr": np.array([0, 3])}),
        ("csc", {"indices": np.array([1, 0, 2])}),
        ("bsr", {"shape": (2, 2)}),
        ("coo", {"coords": (np.array([0, 1, 2]), np.array([0, 1, 2]))}),
        ("dia", {"offsets": np.array([-1, 1, 2**31 - 1])}),
    ],
)
def test_a_malformed_sparse_matrix_is_refused(form, changes):
    with malformed():
        tampered(scipy.sparse.coo_array(DENSE).asformat(form), **changes)


def test_a_library_that_is_not_loaded_is_named_and_not_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "scipy.sparse")
    with raises(Code.FAILED_PRECONDITION, "csr_array.*not imported scipy.sparse"):
        received("scipy.sparse", "csr_array", {})
    assert "scipy.sparse" not in sys.modules
