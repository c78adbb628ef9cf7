"""Rows on their way to the server, packed one after another."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array, as_array
from .errors import InvalidRequest
from .schema import PREFIX_BYTES, Column, Schema, decode_schema

NO_PRIORITY = float("nan")


@dataclass(slots=True)
class Chunk:
    """The rows of one append: uint8, one `schema.record` each. It needs no other message to be understood."""

    schema: Schema
    rows: Array

    def __len__(self) -> int:
        return len(self.rows)

    def column(self, name: str) -> Array:
        return self.rows.view(self.schema.record)[name + "."][:, 0]

    @property
    def priorities(self) -> Array:
        return self.rows.view(np.float64)[:, 0]

    @property
    def streams(self) -> Array:
        return self.rows.view(np.int64)[:, 1]

    def to_message(self) -> dict[str, Any]:
        return {"schema": self.schema.encoded, "rows": self.rows}

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "Chunk":
        encoded, rows = message.get("schema"), message.get("rows")
        if type(encoded) is not bytes or type(rows) is not np.ndarray:
            raise InvalidRequest("a packed chunk needs 'schema' and 'rows'")
        schema = decode_schema(encoded)
        if rows.dtype != np.uint8 or rows.shape[1:] != (PREFIX_BYTES + schema.width,):
            raise InvalidRequest("the packed rows do not match their schema")
        return cls(schema, rows)

    def converted(self, schema: Schema) -> "Chunk":
        """The same rows under another schema, by the rules for any other input."""
        chunk = pack_rows(schema, {name: self.column(name) for name in self.schema.columns})
        chunk.rows[:, :PREFIX_BYTES] = self.rows[:, :PREFIX_BYTES]
        return chunk


def count_rows(value: Any, name: str) -> int:
    if isinstance(value, list | tuple):
        return len(value)
    shape = as_array(value, f"field '{name}'").shape
    if not shape:
        raise InvalidRequest(f"field '{name}' has no leading axis of rows; for single steps use buffer.writer()")
    return shape[0]


def pack_rows(schema: Schema, tree: Any, count: int | None = None) -> Chunk:
    """A checked copy of rows that share a leading axis, with no priority and no stream."""
    values = schema.values(tree)
    if count is None:
        count = count_rows(values[0], next(iter(schema.columns)))
    leading = (count,)
    arrays = [
        column.field.conform(value, leading, column.name) if count or count_rows(value, column.name) else 0
        for column, value in zip(schema.columns.values(), values, strict=True)
    ]
    rows = np.zeros((count, PREFIX_BYTES + schema.width), np.uint8)
    records = rows.view(schema.record)[:, 0]
    records["priority"] = NO_PRIORITY
    for name, array in zip(schema.columns, arrays, strict=True):
        records[name + "."] = array
    return Chunk(schema, rows)


class StepPacker:
    """Packs one step to the same bytes as `pack_rows`, at a fraction of the cost of a NumPy call per field."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._values = schema.values
        self._plan = [
            (column.dtype, column.shape, _scalar_packers(column), column) for column in schema.columns.values()
        ]
        self._padding = bytes(schema.width - schema.used_bytes)

    def pack(self, step: Any, prefix: bytes) -> bytes:
        parts = [prefix]
        for value, (dtype, shape, packers, column) in zip(self._values(step), self._plan):  # noqa: B905
            kind = type(value)
            if kind is np.ndarray:
                if value.dtype == dtype and value.shape == shape:
                    parts.append(value.tobytes())
                    continue
            elif kind in packers:
                try:
                    parts.append(packers[kind](value))
                    continue
                except (struct.error, OverflowError):
                    pass  # `conform` explains it.
            parts.append(column.field.conform(value, (), column.name).tobytes())
        parts.append(self._padding)
        return b"".join(parts)


def _scalar_packers(column: Column) -> dict[type, Callable[[Any], bytes]]:
    """The scalar types that `struct` converts by the same rules as `cast`."""
    if column.shape:
        return {}
    dtype = column.dtype
    pack = struct.Struct("<" + {"int64": "q", "uint64": "Q"}.get(dtype.name, dtype.char)).pack
    kinds: dict[str, list[type]] = {
        "b": [bool, np.bool_],
        "f": [bool, float, np.float16, np.float32, np.float64],
        "i": [bool, int, np.int32, np.int64, dtype.type],
    }
    return dict.fromkeys(kinds[dtype.kind.replace("u", "i")], pack)
