"""Bodies as plain msgpack or JSON, for programs other than our client, beside the packed form."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgpack
import numpy as np
import pydantic_core

from replaybank.protocol import wire
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import MAX_JSON_BYTES, MAX_REPLY_BYTES
from replaybank.protocol.rows.replies import read_rows
from replaybank.protocol.rows.write_back import PADDING

_PACKED_KEYS = {"schema", "columns", "sheets", "parts", "first_only", "reward"}


class Codec(NamedTuple):
    media_type: bytes
    decode: Callable[[bytes], Any]
    encode: Callable[[Any], list[wire.Bytes]]
    reply_limit: int = MAX_REPLY_BYTES
    body_limit: int = 2**63


def _spelled_out(reply: dict[str, Any]) -> dict[str, Any]:
    """The reply with `rows` by field name in place of its packed columns."""
    if "parts" not in reply and not ("ids" in reply and "schema" in reply):
        return reply
    layout, values, notes = read_rows(reply)
    rows = {name: values[name] for name in layout.schema.fields} if layout else {}
    valid = {"valid": notes["step_ids"] != PADDING} if "step_ids" in notes else {}
    return {"rows": rows} | {key: value for key, value in reply.items() if key not in _PACKED_KEYS} | notes | valid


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
JSON = Codec(b"application/json", _decode_json, _encode_json, MAX_JSON_BYTES, MAX_JSON_BYTES)

_BY_MEDIA_TYPE = {codec.media_type: codec for codec in (PACKED, MSGPACK, JSON)} | {
    b"application/x-msgpack": MSGPACK,
    b"application/vnd.msgpack": MSGPACK,
}


def codec_named(header: bytes | None) -> Codec | None:
    if header is None:
        return None
    return _BY_MEDIA_TYPE.get(header) or _BY_MEDIA_TYPE.get(header.split(b",")[0].split(b";")[0].strip().lower())
