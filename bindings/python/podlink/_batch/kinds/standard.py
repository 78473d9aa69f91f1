"""Everyday values of Python's own library."""

import collections
import decimal
import fractions
import pathlib
import types
import uuid
from typing import Any

from podlink._batch.kind import Convert, Kind, check_names, expect, if_exact, only, whole

PAIRS = "pairs"


def _as_text(cls: type) -> Kind:
    return whole(cls.__name__, only(cls), str, lambda text: cls(expect(text, str)))


def _as_attributes(cls: type, *names: str) -> Kind:
    return whole(
        cls.__name__,
        only(cls),
        lambda value: {name: getattr(value, name) for name in names},
        lambda parts: cls(*[parts[name] for name in names]),
    )


def _as_list(cls: type) -> Kind:
    return whole(cls.__name__, only(cls), list, lambda items: cls(expect(items, list)))


def _join_pairs(_: Any, pairs: Any) -> dict[Any, Any]:
    if len(joined := dict(pairs)) != len(pairs):
        raise ValueError("a dict has a key twice")
    check_names("".join(key for key in joined if isinstance(key, str)))
    return joined


def _remake_deque(value: Any, convert: Convert) -> Any:
    return collections.deque(map(convert, value), value.maxlen)


KINDS = [
    *map(_as_text, (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)),
    *map(_as_text, (decimal.Decimal, uuid.UUID)),
    *map(_as_list, (set, frozenset)),
    _as_attributes(fractions.Fraction, "numerator", "denominator"),
    _as_attributes(range, "start", "stop", "step"),
    _as_attributes(slice, "start", "stop", "step"),
    Kind(
        "deque",
        only(collections.deque),
        lambda value, exact: (value.maxlen, list(value)),
        lambda maxlen, items: collections.deque(expect(items, list), maxlen),
        _remake_deque,
    ),
    Kind(
        "bytearray",
        only(bytearray),
        if_exact,
        lambda _, data: bytearray(expect(data, bytes)),
    ),
    Kind(
        "mappingproxy",
        only(types.MappingProxyType),
        if_exact,
        lambda _, items: types.MappingProxyType(items),
        lambda value, convert: types.MappingProxyType(convert(dict(value))),
    ),
    # A dict is one of these by its keys, and not by its class.
    Kind(PAIRS, only(), lambda value, exact: None, _join_pairs),
]
