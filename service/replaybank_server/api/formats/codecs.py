"""Bodies as plain msgpack or JSON, for programs other than our client, beside the packed form."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pydantic_core

from replaybank.protocol import wire
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import MAX_JSON_BYTES, MAX_REPLY_BYTES
from replaybank.protocol.messages import Rows
from replaybank.protocol.rows.replies import decode_rows
from replaybank.protocol.rows.write_back import PADDING


class Codec(NamedTuple):
    media_type: bytes
    decode: Callable[[bytes], Any]
    encode: Callable[[Any], list[wire.Bytes]]
    spell_rows: Callable[[Rows], Mapping[str, Any]]
    reply_limit: int = MAX_REPLY_BYTES
    body_limit: int = 2**63


def _spelled_out(reply: Rows) -> Mapping[str, Any]:
    """With `rows` by field name in place of the packed columns."""
    layout, values, per_row, _ = decode_rows(reply)
    rows = {name: values[name] for name in layout.schema.fields} if layout else {}
    valid = {"valid": per_row["step_ids"] != PADDING} if layout and layout.length else {}
    figures = {key: value for key, value in reply.items() if key in ("generation", "least_probability", "drawable")}
    return {"rows": rows} | per_row | valid | figures


def _encode_msgpack(reply: dict[str, Any]) -> list[wire.Bytes]:
    def array(value: np.ndarray[Any, Any]) -> dict[str, Any]:
        return {"dtype": value.dtype.name, "shape": value.shape, "data": value.ravel().view(np.uint8).data}

    return [msgpack.packb(reply, default=array)]


def _decode_json(body: bytes) -> Any:
    try:
        return pydantic_core.from_json(body)
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def _encode_json(reply: dict[str, Any]) -> list[wire.Bytes]:
    return [pydantic_core.to_json(reply, fallback=np.ndarray.tolist, inf_nan_mode="strings", bytes_mode="base64")]


PACKED = Codec(wire.MEDIA_TYPE.encode(), wire.decode, wire.encode, lambda rows: rows)
MSGPACK = Codec(b"application/msgpack", wire.unpack, _encode_msgpack, _spelled_out)
JSON = Codec(b"application/json", _decode_json, _encode_json, _spelled_out, MAX_JSON_BYTES, MAX_JSON_BYTES)

_BY_MEDIA_TYPE = {codec.media_type: codec for codec in (MSGPACK, JSON)} | {
    b"application/x-msgpack": MSGPACK,
    b"application/vnd.msgpack": MSGPACK,
}


@functools.lru_cache(maxsize=16)
def codec_named(header: bytes | None) -> Codec | None:
    """For a packed body of another version, one that is only good for refusing it: errors look the same in all."""
    if header == PACKED.media_type:
        return PACKED
    family = (header or b"").split(b",")[0].split(b";")[0].strip().lower()
    if header and family == wire.MEDIA_FAMILY.encode():
        return PACKED._replace(media_type=header)
    return _BY_MEDIA_TYPE.get(family)
