"""Takes a nested value apart into arrays and a structure, and puts it together again.

docs/batches.md specifies the structure.
"""

import collections
import dataclasses
import functools
import itertools
import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from podlink import _dlpack
from podlink._batch import columns, notes, registry, strings
from podlink._batch.kind import Exact, Kind, check_names
from podlink._batch.kinds.standard import PAIRS
from podlink._batch.kinds.tensors import OBJECT_ARRAY, is_object_array
from podlink._dlpack import NDArray, dtypes
from podlink._ffi.interrupts import is_interrupt
from podlink._ffi.native import invalid
from podlink.errors import Error

MAX_DEPTH = 32
MAX_TENSORS = 65536  # PODLINK_MAX_BATCH_TENSORS
MAX_NAMEDTUPLE_FIELDS = 1024
MAX_NOTES = 8  # on one node
_LEAST_ALIKE = 8

Spec = tuple[int, tuple[int, ...]]  # a type code and a shape

_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}
_CONTAINERS = frozenset((dict, list, tuple))
_KEYS = frozenset((str, int))
PLAIN = frozenset((np.ndarray, *_CONTAINERS, *_NUMBERS, str, bytes, type(None)))


class Flattened:
    """A value's arrays, their specs, and its structure: as nested tuples, or written out."""

    __slots__ = ("_exact", "_noted", "_path", "arrays", "specs", "strings", "tree")

    def __init__(self, value: object) -> None:
        self.arrays: list[NDArray] = []
        self.specs: list[Spec] = []
        self.strings: list[int] = []  # the positions of the arrays that are packed strings
        self._path: list[str | int] = []  # the keys of a refused part, innermost first
        self._exact = self._noted = False
        try:
            tree = self._node(value, 0)
            self.tree = notes.write(tree) if self._noted else tree
        except Error as error:
            if not self._path or is_interrupt(error):
                raise
            where = "".join(f"[{key!r:.60}]" for key in reversed(self._path))
            raise Error(error.code, f"at {where}: {error.message}") from error.__cause__

    def _leaf(self, tag: str, array: NDArray, code: int = 0) -> Any:
        code = code or dtypes.code_of(array.dtype)
        if code == dtypes.STRING:
            return self._string_leaf(array)
        self.arrays.append(array)
        if code != dtypes.OPAQUE:
            self.specs.append((code, array.shape))
            return tag
        self.specs.append((code, (*array.shape, array.itemsize)))
        return (tag, dtypes.describe(array.dtype))

    def _string_leaf(self, array: NDArray) -> Any:
        data, text = strings.pack(array)
        self.strings.append(len(self.arrays))
        self.arrays.append(data)
        self.specs.append((dtypes.STRING, array.shape))
        return ("array", text) if text else "array"

    def _node(self, value: Any, depth: int, outer_notes: int = 0) -> Any:
        cls: type = type(value)
        if cls is np.ndarray:
            if self._exact and is_object_array(value):
                shape, items = self._split(OBJECT_ARRAY, value)
                note = notes.note(OBJECT_ARRAY.name, shape)
                return self._with_note(note, self._nested(items, depth))
            return self._leaf("array", value)
        if cls in _CONTAINERS:
            return self._nested(value, depth)
        if cls in PLAIN:
            return self._other_leaf(value)
        if cls is Exact:
            return self._exactly(value.value, depth, outer_notes)
        if (kind := registry.kind_of(cls)) is None or not (split := self._split(kind, value)):
            return self._plain(value, depth)
        if outer_notes == MAX_NOTES:
            raise invalid(f"a {_dlpack.type_name(cls)} is split again and again, into itself")
        detail, parts = split
        if parts is value:
            tree = self._plain(value, depth)
        else:
            tree = (self._node if kind.remake else self._exactly)(parts, depth, outer_notes + 1)
        return self._with_note(notes.note(kind.name, detail), tree)

    def _split(self, kind: Kind, value: Any) -> Any:
        try:
            return kind.split(value, self._exact)
        except Exception as error:  # each library has its own
            if is_interrupt(error):
                raise
            raise invalid(f"a {_dlpack.type_name(type(value))} cannot be sent: {error}") from error

    def _with_note(self, note: str, tree: Any) -> Any:
        self._noted = True
        return (notes.NOTED, note, tree)

    def _exactly(self, value: Any, depth: int, outer_notes: int) -> Any:
        before, self._exact = self._exact, True
        tree = self._node(value, depth, outer_notes)
        self._exact = before
        return tree

    def _plain(self, value: Any, depth: int) -> Any:
        if isinstance(value, (tuple, dict, list, Mapping)):
            return self._nested(value, depth)
        return self._other_leaf(value)

    def _nested(self, value: Any, depth: int) -> Any:
        if depth == MAX_DEPTH:
            raise invalid(f"a batch nests more than {MAX_DEPTH} deep, or contains itself")
        if (
            type(value) is list
            and len(value) >= _LEAST_ALIKE
            and (tree := self._alike(value, depth))
        ):
            return tree
        unsupported = None
        if columns.is_worthwhile(value):
            try:
                return self._in_columns(value, depth)
            except columns.Unsupported as reason:
                unsupported = reason.kind
        before = len(self.arrays)
        tree = self._container(value, depth)
        if (tensors := len(self.arrays) - before) > MAX_TENSORS:
            raise _too_many(value, tensors, unsupported)
        return tree

    def _alike(self, items: list[Any], depth: int) -> Any:
        """A list of one registered type, as the list of their parts, which may fit into columns."""
        cls: type = type(items[0] if items[0] is not None else next(filter(_is_value, items), None))
        if cls in PLAIN or (kind := registry.kind_of(cls)) is None:
            return None
        if not {cls, type(None)}.issuperset(map(type, items)):
            return None
        details = []
        all_parts: list[Any] = []
        for item in items:
            parts = None
            if item is not None:
                try:
                    detail, parts = self._split(kind, item) or (None, item)
                except Error as error:
                    if not is_interrupt(error):
                        self._path.append(len(all_parts))
                    raise
                if parts is item or parts is None or type(parts) not in PLAIN:
                    return None
                details.append(detail)
            all_parts.append(parts)
        if details.count(details[0]) < len(details):
            return None
        tree = (self._node if kind.remake else self._exactly)(all_parts, depth, 0)
        return self._with_note(notes.note(registry.EACH, [kind.name, details[0]]), tree)

    def _in_columns(self, value: Any, depth: int) -> Any:
        encoded = columns.Columns(value, MAX_DEPTH - depth)
        for array in encoded.arrays:
            self._leaf("array", array)
        return (columns.NODE, encoded.tree)

    def _container(self, value: Any, depth: int) -> Any:
        head: tuple[Any, ...]
        keys: Sequence[str | int] = range(len(value))
        if isinstance(value, list):
            head = ("list",)
        elif not isinstance(value, tuple):
            if (named := _keys(value, self._exact)) is None:
                pairs = [(Exact(key), item) for key, item in value.items()]
                return self._with_note(notes.note(PAIRS), self._container(pairs, depth))
            keys = named
            head, value = ("dict", keys), value.values()
        elif fields := getattr(value, "_fields", None):
            keys = tuple(fields)
            head = ("namedtuple", type(value).__name__, keys)
        else:
            head = ("tuple",)
        children = []
        try:
            for child in value:
                children.append(self._node(child, depth + 1))
        except Error:
            self._path.append(keys[len(children)])
            raise
        return (*head, *children)

    def _other_leaf(self, value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, np.generic):
            return self._leaf("scalar", np.asarray(value))
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            return self._leaf("bigint", np.frombuffer(columns.digits_of(value), np.uint8))
        for kind, dtype in _NUMBERS.items():
            if isinstance(value, kind):
                return self._leaf("number", np.array(value, dtype))
        if isinstance(value, str):
            return self._leaf("str", np.frombuffer(value.encode(errors="surrogatepass"), np.uint8))
        if isinstance(value, (bytes, bytearray, memoryview)):
            return self._leaf("bytes", np.frombuffer(bytes(value), np.uint8))
        if not hasattr(value, "__dlpack__"):
            raise invalid(
                f"a batch cannot hold a {_dlpack.type_name(type(value))}, since nothing is pickled;"
                " use arrays, numbers and strings in lists, dicts or dataclasses, or call"
                " podlink.register_type for it"
            )
        code, array = _dlpack.view(value)
        return self._leaf("array", array, code)


_is_value = functools.partial(operator.is_not, None)


def _keys(mapping: Any, exact: bool) -> tuple[str | int, ...] | None:
    """The keys as a dict's node has them, or None if it cannot."""
    keys = tuple(mapping)
    if _KEYS.issuperset(map(type, keys)):
        return keys
    if exact or not all(
        isinstance(k, (str, int, np.integer)) and type(k) is not bool for k in keys
    ):
        return None
    return tuple(key if isinstance(key, str) else int(key) for key in keys)


def _too_many(container: Any, tensors: int, unsupported: type | None) -> Error:
    items = container.values() if isinstance(container, Mapping) else container
    kind = unsupported or collections.Counter(map(type, items)).most_common(1)[0][0]
    return invalid(
        f"a {_dlpack.type_name(type(container))} with items of type {_dlpack.type_name(kind)} needs"
        f" {tensors} tensors, but the limit is {MAX_TENSORS}; stack arrays into one, and keep plain"
        " numbers and strings in lists of their own"
    )


def dump(tree: Any) -> bytes:
    return tree if type(tree) is bytes else notes.dumps(tree).encode()


# Builds n batches of one layout at once, with zip and map. It is given a series of n arrays for
# each tensor of the layout.
Builder = Callable[[Iterator[list[Any]], int], Iterable[Any]]


@dataclasses.dataclass(eq=False)
class Plan:
    """How to rebuild values of one structure."""

    build: Builder
    opaque: list[dtypes.DType | None]  # for each tensor, its type if that is opaque


_CONVERSIONS: dict[str, Callable[[Any], Any]] = {
    "scalar": lambda array: array if isinstance(array, _dlpack.Tensor) else array[()],
    "number": lambda array: array.item(),
    "bigint": lambda array: int.from_bytes(array.tobytes(), "little", signed=True),
    "bytes": lambda array: array.tobytes(),
    "str": lambda array: array.tobytes().decode(errors="surrogatepass"),
}


@dataclasses.dataclass
class _Reading:
    """How far a walk through a structure has come."""

    notes: dict[int, list[Any]]  # those of the nodes that are still to come
    nodes: int = 0
    opaque: list[dtypes.DType | None] = dataclasses.field(default_factory=list)


def plan(structure: bytes, tensors: int) -> Plan:
    """Reads a structure that is not trusted. An empty one stands for a list of the tensors."""
    # The JSON parser's own limit on depth is the interpreter's, which a program may have lifted.
    _check_depth(structure)
    if noted := notes.text_after(structure):
        _check_depth(noted)
    tree = json.loads(structure.decode()) if structure else ["list", *["array"] * tensors]
    reading = _Reading(notes.read(noted))
    if noted:
        check_names(notes.dumps([tree, reading.notes]))
    build, opaque = _builder(tree, reading, 0), reading.opaque
    if reading.notes:
        raise ValueError("it has a note on a node that does not exist")
    if len(opaque) != tensors:
        raise ValueError(f"it describes {len(opaque)} tensors, but the batch has {tensors}")
    return Plan(build, opaque)


# By character. np.isin would import a module, which fails when descriptors have run out.
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def _check_depth(structure: bytes) -> None:
    outside_strings = structure.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2]
    marks = np.frombuffer(b"".join(outside_strings), np.uint8)
    steps = _DEPTH_STEPS[marks]
    if steps.cumsum().max(initial=0) > 4 * MAX_DEPTH:  # with room for the deepest dtype
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")


def _builder(tree: Any, reading: _Reading, depth: int) -> Builder:
    own = reading.notes.pop(reading.nodes, ())
    reading.nodes += 1
    build = _plain_builder(tree, reading, depth)
    if not own:
        return build
    if len(own) > MAX_NOTES + 1:  # the last may be that of a list's items or of a dict's keys
        raise ValueError(f"a node has {len(own)} notes")

    def build_noted(series: Iterator[list[Any]], n: int) -> Iterable[Any]:
        values = build(series, n)
        for name, detail in reversed(own):  # not with map, which a StopIteration would cut short
            values = [registry.join(name, detail, parts) for parts in values]
        return values

    return build_noted


def _plain_builder(tree: Any, reading: _Reading, depth: int) -> Builder:
    opaque = reading.opaque
    match tree:
        case None:
            return lambda series, n: itertools.repeat(None, n)
        case str(tag) if tag == "array" or tag in _CONVERSIONS:
            opaque.append(None)
            return _leaf_builder(tag)
        case ["array", [strings.TEXT, *_] as text]:
            opaque.append(None)
            as_text = strings.text_reader(text)
            return lambda series, n: map(as_text, next(series))
        case ["array" | "scalar" as tag, dtype]:
            opaque.append(dtypes.rebuild(dtype))
            return _leaf_builder(tag)
        case [columns.NODE, column]:
            read, tensors = columns.reader(column, MAX_DEPTH - depth)
            opaque += [None] * tensors
            return _columns_builder(read, tensors)
        case _ if depth == MAX_DEPTH:
            raise ValueError(f"it nests more than {MAX_DEPTH} deep")
    make, children = _container(tree)
    builders = [_builder(child, reading, depth + 1) for child in children]
    if not builders:
        return lambda series, n: map(make, itertools.repeat((), n))
    return lambda series, n: map(make, zip(*[b(series, n) for b in builders], strict=True))


def _leaf_builder(tag: str) -> Builder:
    if tag == "array":
        return lambda series, n: next(series)
    return lambda series, n: map(_CONVERSIONS[tag], next(series))


def _columns_builder(read: columns.Reader, tensors: int) -> Builder:
    def build(arrays: tuple[Any, ...]) -> Any:
        (value,) = read(iter(arrays))
        return value

    return lambda series, n: map(build, zip(*itertools.islice(series, tensors), strict=True))


def _container(tree: Any) -> tuple[Callable[[Iterable[Any]], Any], list[Any]]:
    match tree:
        case ["tuple", *children]:
            return tuple, children
        case ["list", *children]:
            return list, children
        case ["dict", list(keys), *children] if columns.are_keys(keys, len(children)):
            return lambda row: dict(zip(keys, row)), children  # noqa: B905 (checked; strict is slow)
        case ["namedtuple", str(name), list(fields), *children] if (
            len(fields) == len(children) <= MAX_NAMEDTUPLE_FIELDS
        ):
            return _namedtuple(name, tuple(fields))._make, children
    raise ValueError(f"{tree!r:.80} is not a known node")


@functools.lru_cache(maxsize=256)
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    """A class like the sender's. Importing the real one would let a peer choose what runs here."""
    return collections.namedtuple(name, fields, rename=True)
