"""Arrow's tables and arrays, each as one tensor of bytes in Arrow's streaming format."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from podlink._batch.kind import Kind, Split, derived_from, expect, library

# Reading a schema hands each extension type's metadata to the class that is registered for it, and
# some of those unpickle it. These only parse JSON.
_SAFE_EXTENSIONS = {
    b"arrow.bool8",
    b"arrow.fixed_shape_tensor",
    b"arrow.json",
    b"arrow.opaque",
    b"arrow.uuid",
    b"pandas.interval",
    b"pandas.period",
}
_EXTENSION_KEY = b"ARROW:extension:name"
_HIDDEN_KEY = b"arrow:EXTENSION:name"


def _is_number_array(pa: Any, value: Any) -> bool:
    """Such an array is a DLPack tensor, which programs count on getting as a NumPy array."""
    return (
        isinstance(value, pa.Array)
        and (pa.types.is_integer(value.type) or pa.types.is_floating(value.type))
        and not value.null_count
    )


def _split(value: Any, exact: bool) -> Split:
    pa = sys.modules["pyarrow"]
    if not exact and _is_number_array(pa, value):
        return None
    if isinstance(value, (pa.Table, pa.RecordBatch)):
        form, table = "Table" if isinstance(value, pa.Table) else "RecordBatch", value
    elif isinstance(value, pa.ChunkedArray):
        form, table = "ChunkedArray", pa.table([value], [""])
    else:
        form, table = "Array", pa.record_batch([value], [""])
    _without_unsafe_types(pa, table.schema.serialize().to_pybytes())
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return form, np.frombuffer(sink.getvalue(), np.uint8)


def _extensions(pa: Any, fields: Iterable[Any]) -> Iterator[tuple[str, bytes]]:
    for field in fields:
        if (name := (field.metadata or {}).get(_HIDDEN_KEY)) is not None:
            yield field.name, name
        held = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        yield from _extensions(pa, map(held.field, range(held.num_fields)))


def _without_unsafe_types(pa: Any, schema: bytes) -> bytes:
    """Checks a schema's message, by reading it with its extension types hidden from Arrow.

    It returns what was checked, written anew, or the message itself if it has no such types.
    """
    if _EXTENSION_KEY not in schema:
        return schema
    if _HIDDEN_KEY in schema:
        raise ValueError(f"its schema has the text {_HIDDEN_KEY.decode()}")
    hidden = pa.ipc.read_schema(pa.py_buffer(schema.replace(_EXTENSION_KEY, _HIDDEN_KEY)))
    for column, name in _extensions(pa, hidden):
        if name not in _SAFE_EXTENSIONS:
            raise ValueError(
                f"the field {column!r:.80} has the extension type {name.decode()!r:.80}, which may"
                " unpickle; cast it to its storage type"
            )
    return bytes(hidden.serialize().to_pybytes().replace(_HIDDEN_KEY, _EXTENSION_KEY))


def _join(form: Any, data: Any) -> Any:
    pa = library("pyarrow", f"pyarrow.{form}")
    stream = pa.py_buffer(expect(data, np.ndarray))
    pa.ipc.read_message(source := pa.BufferReader(stream))
    schema = stream[: source.tell()].to_pybytes()
    if (checked := _without_unsafe_types(pa, schema)) != schema:
        stream = pa.py_buffer(checked + stream[len(schema) :].to_pybytes())
    reader = pa.ipc.open_stream(stream)
    _ = reader.schema.names  # validation does not check that they are UTF-8
    batches = list(reader)
    for batch in batches:
        batch.validate(full=True)
    match form, batches:
        case "Table", _:
            return pa.Table.from_batches(batches, reader.schema)
        case "ChunkedArray", _:
            return pa.Table.from_batches(batches, reader.schema).column(0)
        case "RecordBatch", [batch]:
            return batch
        case "Array", [batch]:
            return batch.column(0)
    raise ValueError(f"{len(batches)} record batches are no {form!r:.80}")


KINDS = [
    Kind(
        "pyarrow",
        derived_from("pyarrow", "Table", "RecordBatch", "ChunkedArray", "Array"),
        _split,
        _join,
    )
]
