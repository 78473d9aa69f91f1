"""Carries many plain Python values in a few tensors, with no Python work for each value.

A column is a sequence of values, and docs/batches.md specifies its forms. engine/tensor/columns.go
expands columns for the peers that do not take them.
"""

import array
import collections
import contextlib
import functools
import marshal
import operator
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain, count, pairwise, repeat
from typing import Any

import numpy as np

from podlink._dlpack import NDArray
from podlink._ffi.interrupts import is_interrupt

# A podlink that does not know the node quotes its name in the error.
NODE = "columns (update podlink to read them)"

_LEAST_VALUES = 8  # fewer are as quick one by one
_MAX_POSITIONS = 16
_MAX_KEYS = 256  # a dict with more is a table, and not a record
_MANY_ITEMS = 1 << 16

_SCALARS = {np.dtype(code).type for code in "?bhilqBHILQefdFD"}
_LEAVES = {bool, int, float, complex, str, bytes, type(None), *_SCALARS}
_CONTAINERS = {list, tuple, dict}


class Unsupported(Exception):
    """A value of this type cannot be in a column."""

    def __init__(self, kind: type) -> None:
        self.kind = kind


def is_worthwhile(container: Any) -> bool:
    """Guesses from its first items whether a container holds many plain values."""
    if type(container) is dict and len(container) <= _MAX_KEYS:
        return False
    kind, size = _first_leaf(container)
    return size >= _LEAST_VALUES and (kind in _LEAVES or kind in _CONTAINERS)


def _first_leaf(value: Any) -> tuple[type, int]:
    size = 1
    for _ in range(_LEAST_VALUES):
        if type(value) not in _CONTAINERS or not value:
            break
        size *= len(value)
        value = next(iter(value.values())) if type(value) is dict else value[0]
    return type(value), size


class Columns:
    """One value as a column: its description as nested tuples, and its arrays."""

    def __init__(self, value: object, max_depth: int) -> None:
        self.arrays: list[NDArray] = []
        self._max_depth = max_depth
        self._outer: list[list[Any]] = []  # the columns of containers that are being taken apart
        self.tree = self._column([value])

    def _column(self, values: list[Any]) -> Any:
        kind = type(values[0]) if values else type(None)
        if len(set(map(type, values[:: len(values) // 16 + 1]))) > 1:  # a sample is quicker
            return self._mixed(values)
        if (numbers := _small_numbers(kind, values)) is not None:
            return self._leaf("number", numbers)
        if operator.countOf(map(type, values), kind) < len(values):
            return self._mixed(values)
        return self._column_of(kind, values)

    def _mixed(self, values: list[Any]) -> Any:
        objects = np.fromiter(values, object, len(values))
        types = np.fromiter(map(type, values), object, len(values))
        type_ids = np.frombuffer(types.tobytes(), np.uintp)
        self.arrays.append(which := np.zeros(len(values), np.uint8))
        columns: list[Any] = []
        left = np.ones(len(values), bool)
        while left[first := left.argmax()]:
            kind = types[first]
            at = np.flatnonzero(type_ids == id(kind))
            which[at], left[at] = len(columns), False
            part = objects.take(at).tolist()
            numbers = _small_numbers(kind, part)
            columns.append(
                self._column_of(kind, part) if numbers is None else self._leaf("number", numbers)
            )
        return ("mixed", *columns)

    def _column_of(self, kind: type, values: list[Any]) -> Any:
        if kind in _CONTAINERS and len(self._outer) < self._max_depth:
            self._outer.append(values)
            tree = self._dicts(values) if kind is dict else self._sequences(kind.__name__, values)
            self._outer.pop()
            return tree
        if kind is int:
            return self._integers(values)
        if kind in (bool, float, complex):
            return self._leaf("number", np.fromiter(values, kind, len(values)))
        if kind in _SCALARS:
            return self._leaf("scalar", np.array(values, kind))
        if kind is str:
            return self._leaf("str", _terminated(values))
        if kind is bytes:
            return self._bytes("bytes", values)
        if kind is type(None):
            return self._leaf(None, np.zeros(len(values), np.uint8))
        raise Unsupported(kind)

    def _leaf(self, tag: str | None, *arrays: NDArray) -> str | None:
        self.arrays += arrays
        return tag

    def _integers(self, values: list[int]) -> Any:
        for code in "qQ":
            with contextlib.suppress(OverflowError):
                return self._leaf("number", np.frombuffer(array.array(code, values), code))
        return self._bytes("bigint", list(map(digits_of, values)))

    def _bytes(self, tag: str, values: list[bytes]) -> Any:
        return self._leaf(tag, _lengths(values), np.frombuffer(b"".join(values), np.uint8))

    def _sequences(self, tag: str, rows: list[Any]) -> Any:
        first = rows[0]
        if (
            0 < len(first) <= _MAX_POSITIONS
            and (len(rows) > _MAX_POSITIONS or len({_first_leaf(item)[0] for item in first}) > 1)
            and operator.countOf(map(len, rows), len(first)) == len(rows)
        ):
            return self._records((tag,), rows, range(len(first)))
        return (tag, self._items(rows, rows))

    def _dicts(self, rows: list[dict[Any, Any]]) -> Any:
        first, keys = list(rows[0]), _joined(rows)
        alike = 0 < len(first) <= _MAX_KEYS and keys == first * len(rows)
        # Equal string keys have one type. Others must each be checked, since 1 equals True and 1.0.
        if not (alike and set(map(type, first)) == {str}):
            for kind in set(map(type, keys)) - {str, int}:
                raise Unsupported(kind)
        if alike and operator.countOf(map(len, rows), len(first)) == len(rows):
            return self._records(("dict", tuple(first)), rows, first)
        return ("dict", tuple(keys), self._items(rows, map(dict.values, rows)))

    def _records(self, head: Any, rows: list[Any], positions: Iterable[Any]) -> Any:
        columns = [self._column(list(map(operator.itemgetter(at), rows))) for at in positions]
        return ("records", head, *columns)

    def _items(self, rows: list[Any], contents: Iterable[Iterable[Any]]) -> Any:
        self.arrays.append(lengths := _lengths(rows))
        if len(rows) == 1 and type(rows[0]) is list:
            return self._column(rows[0])
        # A container that contains itself multiplies at each level, and would use up memory before
        # the limit on depth stopped it.
        if lengths.sum() > _MANY_ITEMS:
            outer = set(map(id, chain.from_iterable(self._outer[:-1])))
            if not outer.isdisjoint(map(id, filter(None, rows))):
                raise Unsupported(type(rows[0]))
        return self._column(_joined(contents))


def digits_of(number: int) -> bytes:
    return number.to_bytes(number.bit_length() // 8 + 1, "little", signed=True)


def _joined(rows: Iterable[Iterable[Any]]) -> list[Any]:
    return functools.reduce(operator.iadd, rows, [])


def _lengths(values: list[Any]) -> NDArray:
    return np.fromiter(map(len, values), np.int64, len(values))


def _small_numbers(kind: type, values: list[Any]) -> NDArray | None:
    """The values as an array, if they are all bools, all floats or all ints of up to 32 bits.

    marshal writes each as a letter for its exact type and a fixed number of bytes, several times
    faster than anything else checks and converts them. Its output never leaves this function.
    """
    if not (kind is float or kind is bool or (kind is int and abs(values[0]) < 2**31)):
        return None
    try:
        written = marshal.dumps(values, 2)
    except ValueError as error:
        if is_interrupt(error):
            raise
        return None
    start, step = 5, {bool: 1, int: 5, float: 9}[kind]
    if len(written) != start + step * len(values):
        return None
    letters = np.frombuffer(written, np.uint8)[start::step]
    if kind is bool:
        truths: NDArray = letters == ord("T")
        return truths if (truths | (letters == ord("F"))).all() else None
    letter, stored = ("i", "<i4") if kind is int else ("g", "<f8")
    if np.count_nonzero(letters != ord(letter)):
        return None
    numbers = np.ndarray(len(values), stored, written, start + 1, (step,)).copy()
    if kind is int and (most := int(numbers.view("<u4").max())) < 1 << 16:
        return numbers.astype(np.uint8 if most < 1 << 8 else np.uint16)  # as masks and tokens are
    return numbers


def _terminated(strings: list[str]) -> NDArray:
    whole = "".join(strings)
    used = set(whole) if "\0" in whole else ()
    end = next(character for character in map(chr, count()) if character not in used)
    if end >= "\ud800":
        raise Unsupported(str)
    return np.frombuffer((end.join(strings) + end).encode(errors="surrogatepass"), np.uint8)


# Takes a column's tensors from the iterator, and returns its values. There are never more of those
# than the tensors have bytes, whatever a peer claims.
Reader = Callable[[Iterator[Any]], list[Any]]


def reader(tree: Any, max_depth: int) -> tuple[Reader, int]:
    """Checks a description that is not trusted. Returns its reader and its number of tensors."""
    match tree:
        case None:
            return lambda tensors: [None] * len(_next(tensors, "u")), 1
        case "number":
            return lambda tensors: _next(tensors, "biufc").tolist(), 1
        case "scalar":
            return lambda tensors: list(_next(tensors, "biufc")), 1
        case "str":
            return _read_strings, 1
        case "bytes":
            return _read_bytes, 2
        case "bigint":
            return _read_bigints, 2
        case ["mixed", *children] if not any(c[0] == "mixed" for c in children if type(c) is list):
            return _parent(_read_mixed, 1, children, max_depth)
        case _ if max_depth == 0:
            raise ValueError("it nests too deep")
        case ["list", "number"]:
            return _read_lists_of_numbers, 2
        case ["list" | "tuple" as tag, child]:
            return _parent(functools.partial(_read_rows, tag), 1, [child], max_depth - 1)
        case ["dict", list(keys), child] if set(map(type, keys)) <= {str, int}:
            return _parent(functools.partial(_read_dicts, keys), 1, [child], max_depth - 1)
        case ["records", ["list" | "tuple" as tag], _, *_]:
            return _parent(functools.partial(_read_positions, tag), 0, tree[2:], max_depth - 1)
        case ["records", ["dict", list(keys)], _, *_] if are_keys(keys, len(tree) - 2):
            return _parent(functools.partial(_read_records, keys), 0, tree[2:], max_depth - 1)
    raise ValueError(f"{tree!r:.80} is not a known column")


def are_keys(keys: list[Any], count: int) -> bool:
    return all(type(key) in (str, int) for key in keys) and len(keys) == len(set(keys)) == count


def _parent(
    combine: Callable[..., list[Any]], own: int, children: list[Any], max_depth: int
) -> tuple[Reader, int]:
    """A reader that calls `combine` with its own tensors and then the children's values."""
    readers = [reader(child, max_depth) for child in children]

    def read(tensors: Iterator[Any]) -> list[Any]:
        taken = [_next(tensors, "iu") for _ in range(own)]
        return combine(*taken, *[read_child(tensors) for read_child, _ in readers])

    return read, own + sum(tensors for _, tensors in readers)


def _next(tensors: Iterator[Any], kinds: str) -> Any:
    tensor = next(tensors)
    if type(tensor) is not np.ndarray or tensor.ndim != 1 or tensor.dtype.kind not in kinds:
        raise ValueError(f"a column cannot have dtype {tensor.dtype} and shape {tensor.shape}")
    return tensor


def _cut(whole: Any, lengths: NDArray) -> list[Any]:
    sizes = lengths.tolist()
    if min(sizes, default=0) < 0 or sum(sizes) != len(whole):
        raise ValueError(f"a column's lengths do not add up to its {len(whole)} items")
    return [whole[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]


def _read_strings(tensors: Iterator[Any]) -> list[str]:
    text: str = _next(tensors, "u").tobytes().decode(errors="surrogatepass")
    strings = text.split(text[-1])
    strings.pop()
    return strings


def _read_bytes(tensors: Iterator[Any]) -> list[bytes]:
    lengths = _next(tensors, "i")
    return _cut(_next(tensors, "u").tobytes(), lengths)


def _read_bigints(tensors: Iterator[Any]) -> list[int]:
    convert = int.from_bytes
    return [convert(digits, "little", signed=True) for digits in _read_bytes(tensors)]


def _read_lists_of_numbers(tensors: Iterator[Any]) -> list[Any]:
    """Like _read_rows, but long rows are made with no list of all the numbers in between."""
    lengths, numbers = _next(tensors, "i"), _next(tensors, "biufc")
    if len(numbers) < 32 * len(lengths):
        return _cut(numbers.tolist(), lengths)
    return [row.tolist() for row in _cut(numbers, lengths)]


def _read_rows(tag: str, lengths: NDArray, items: list[Any]) -> list[Any]:
    if tag == "list" and lengths.tolist() == [len(items)]:
        return [items]
    return _cut(items if tag == "list" else tuple(items), lengths)


def _read_dicts(keys: list[Any], lengths: NDArray, values: list[Any]) -> list[Any]:
    dicts = list(map(dict, map(zip, _cut(keys, lengths), _cut(values, lengths))))
    if sum(map(len, dicts)) != len(keys):
        raise ValueError("a dict has a key twice")
    return dicts


def _read_positions(tag: str, *columns: list[Any]) -> list[Any]:
    rows = zip(*columns, strict=True)
    return list(rows if tag == "tuple" else map(list, rows))


def _read_records(keys: list[Any], *columns: list[Any]) -> list[Any]:
    if len(set(map(len, columns))) > 1:
        raise ValueError("the columns of some records differ in length")
    rows = list(map(dict.copy, repeat(dict.fromkeys(keys), len(columns[0]))))
    for key, column in zip(keys, columns, strict=True):
        collections.deque(map(operator.setitem, rows, repeat(key), column), maxlen=0)
    return rows


def _read_mixed(which: NDArray, *columns: list[Any]) -> list[Any]:
    if which.dtype != np.uint8 or np.bincount(which).tolist() != list(map(len, columns)):
        raise ValueError("mixed values do not match their columns")
    sources = np.fromiter(map(iter, columns), object, len(columns))
    return list(map(next, sources.take(which).tolist()))
