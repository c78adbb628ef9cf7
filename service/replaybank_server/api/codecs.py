"""Bodies as plain msgpack or JSON, for programs other than our client, beside the packed form."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pydantic_core

from replaybank.protocol import wire
from replaybank.protocol.arrays import as_array, cast, checked_dtype
from replaybank.protocol.columns import layout_of, read_columns
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.field import checked_shape
from replaybank.protocol.limits import MAX_JSON_REPLY_BYTES, MAX_REPLY_BYTES
from replaybank.protocol.tree import flatten

_ARRAY_KEYS = {"dtype", "shape", "data"}
_PACKED_KEYS = {"schema", "columns", "sheets", "first_only", "reward"}


class Codec(NamedTuple):
    media_type: bytes
    decode: Callable[[bytes], Any]
    encode: Callable[[Any], list[wire.Bytes]]
    reply_limit: int = MAX_REPLY_BYTES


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


def _spelled_out(reply: dict[str, Any]) -> dict[str, Any]:
    """The reply with `rows` by field name in place of its packed columns."""
    if "ids" not in reply or "schema" not in reply:
        return reply
    rows = {}
    if reply["schema"] is not None:
        layout = layout_of(reply)
        values = read_columns(layout, reply)
        rows = {name: values[name] for name in layout.schema.fields}
    if "step_ids" in reply:
        reply = reply | {"valid": reply["step_ids"] >= 0}
    return {"rows": rows} | {key: value for key, value in reply.items() if key not in _PACKED_KEYS}


def _encode_msgpack(reply: dict[str, Any]) -> list[wire.Bytes]:
    def array(value: np.ndarray[Any, Any]) -> dict[str, Any]:
        return {"dtype": value.dtype.name, "shape": value.shape, "data": value.ravel().view(np.uint8).data}

    return [msgpack.packb(_spelled_out(reply), default=array)]


def _decode_json(body: bytes) -> Any:
    try:
        return pydantic_core.from_json(body)
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def _encode_json(reply: dict[str, Any]) -> list[wire.Bytes]:
    return [
        pydantic_core.to_json(
            _spelled_out(reply), fallback=np.ndarray.tolist, inf_nan_mode="strings", bytes_mode="base64"
        )
    ]


PACKED = Codec(wire.MEDIA_TYPE.encode(), wire.decode, wire.encode)
MSGPACK = Codec(b"application/msgpack", wire.unpack, _encode_msgpack)
JSON = Codec(b"application/json", _decode_json, _encode_json, MAX_JSON_REPLY_BYTES)

_BY_MEDIA_TYPE = {codec.media_type: codec for codec in (PACKED, MSGPACK, JSON)} | {
    b"application/x-msgpack": MSGPACK,
    b"application/vnd.msgpack": MSGPACK,
}


def codec_named(header: bytes | None) -> Codec | None:
    if header is None:
        return None
    return _BY_MEDIA_TYPE.get(header) or _BY_MEDIA_TYPE.get(header.split(b",")[0].split(b";")[0].strip().lower())
