"""Arrays, rows and parameters as a plain msgpack or JSON client spells them."""

import math
from typing import Any

import msgpack
import numpy as np

from replaybank.protocol.arrays import as_array, cast, checked_dtype, checked_priorities
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import MAX_NESTING
from replaybank.protocol.messages import Append
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.rows.stream_keys import CUT, named_key
from replaybank.protocol.schema.field import checked_shape
from replaybank.protocol.schema.roles import first_schema
from replaybank.protocol.schema.schema import Schema
from replaybank.protocol.schema.tree import flatten

from ...core.buffer import Buffer

_ARRAY_KEYS = {"dtype", "shape", "data"}


def _is_array(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == _ARRAY_KEYS and isinstance(value["dtype"], str)


def plain_array(value: Any, what: str) -> Any:
    """An array from `{dtype, shape, data}`, whose data is little-endian bytes or a list. Other values pass."""
    if isinstance(value, list) and any(map(_is_array, value[:1])):  # Rows of variable length.
        return [plain_array(row, what) if _is_array(row) else row for row in value]
    if not _is_array(value):
        return value
    dtype, shape, data = checked_dtype(value["dtype"], what), checked_shape(value["shape"]), value["data"]
    if isinstance(data, bytes):
        size, expected, unit = len(data), math.prod(shape) * dtype.itemsize, "bytes"
    else:
        data = cast(as_array(data, what), dtype, what)
        size, expected, unit = data.size, math.prod(shape), "values"
    if size != expected:
        raise InvalidRequest(f"{what} has {size} {unit} of data, but {dtype} of shape {shape} takes {expected}")
    return np.frombuffer(data, dtype).reshape(shape) if isinstance(data, bytes) else data.reshape(shape)


def plain_fields(rows: Any) -> dict[str, Any]:
    """Values by dotted name, from flat or nested maps."""
    leaves = flatten(rows, lambda name, branch: _is_array(branch))
    return {name: plain_array(value, f"field '{name}'") for name, (_, value) in leaves.items()}


def plain_tree(node: Any, depth: int = 0) -> Any:
    """Published parameters, with each `{dtype, shape, data}` as an array."""
    if depth > 3 * MAX_NESTING + 3:  # Our client spells a tuple or a dict with odd keys in up to three levels.
        raise InvalidRequest(f"the parameters are nested deeper than the limit of {MAX_NESTING}")
    if _is_array(node):
        return plain_array(node, "a parameter")
    if isinstance(node, dict):
        if not all(isinstance(key, str) for key in node):
            raise InvalidRequest("the parameters' names must be strings")
        return {key: plain_tree(value, depth + 1) for key, value in node.items()}
    if isinstance(node, msgpack.ExtType | msgpack.Timestamp):
        raise InvalidRequest("parameters cannot hold msgpack extensions")
    return [plain_tree(item, depth + 1) for item in node] if isinstance(node, list) else node


def plain_append(buffer: Buffer, message: Append) -> Chunk:
    priorities, stream, cut = message.get("priorities"), message.get("stream"), message.get("cut")
    if message.get("rows") is None:
        raise InvalidRequest("an append needs 'rows'")
    values = plain_fields(message["rows"])
    schema = buffer.schema or Schema(first_schema(values, buffer.settings.roles, batched=True).fields, {})
    chunk = buffer.pack(schema, values)
    if priorities is not None:
        chunk.priorities[:] = checked_priorities(plain_array(priorities, "priorities"), len(chunk))
    for name, entries in (("stream", stream), ("cut", cut)):
        if isinstance(entries, list) and (len(entries) != len(chunk) or stream is None):
            raise InvalidRequest(f"'{name}' needs one entry for each of the {len(chunk)} rows, and 'cut' a 'stream'")
    if stream is not None:
        keys = named_key(stream) if isinstance(stream, str) else list(map(named_key, stream))
        chunk.streams[:] = np.array(keys, np.int64) | np.array(cut or 0) * CUT
    return chunk
