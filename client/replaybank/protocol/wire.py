"""The packed body that our client and server exchange: a msgpack message followed by its arrays' raw bytes.

    u32 message size | msgpack message | each array, starting on a multiple of 16

In the message an array is a msgpack extension with its dtype, offset and shape. So arrays are sent from their own
memory and read in place, already aligned.
"""

import math
import struct
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgpack
import numpy as np

from .arrays import DTYPES, Array
from .errors import InvalidRequest
from .limits import MAX_MESSAGE_VALUES

# Raise the version with any change that the other side would misread.
VERSION = 2
MEDIA_FAMILY = "application/x-replaybank"
MEDIA_TYPE = f"{MEDIA_FAMILY}; version={VERSION}"

Bytes = bytes | bytearray | memoryview

_SIZE = struct.Struct("<I")
_ALIGNMENT = 16
_DTYPE_OF_CODE = dict(enumerate(DTYPES.values()))
_CODE_OF_DTYPE = {dtype: code for code, dtype in _DTYPE_OF_CODE.items()}
_CODE_OF_BYTES = _CODE_OF_DTYPE[np.dtype(np.uint8)]
_SMALL_BYTES = 2**12
_SMALL_TYPES = (np.ndarray, bytes)
# Below this, copying the parts together costs less than one more system call.
_JOIN_BYTES = 2**17


class Later(ABC):
    """A flat array of bytes that is only made while the body is sent. It stays among the body's parts."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def pieces(self) -> AsyncIterator[Bytes]: ...


def encode(message: Any) -> list[Any]:
    """The parts of a body. Large arrays are not copied, so they must not change until the parts are sent."""
    parts: list[Any] = []
    size = 0

    def attach(value: Any) -> Any:
        nonlocal size
        if isinstance(value, np.ndarray) and value.dtype in _CODE_OF_DTYPE:
            part: Any = np.asarray(value).ravel()
            code, shape, nbytes = _CODE_OF_DTYPE[value.dtype], value.shape, part.nbytes
            if nbytes >= _JOIN_BYTES:
                part = part.view(np.uint8).data
        elif isinstance(value, np.generic):
            return value.item()
        elif isinstance(value, Later):
            part, code, shape, nbytes = value, _CODE_OF_BYTES, (len(value),), len(value)
        else:
            raise TypeError(f"a {type(value).__name__} is not a number, string, list or dict")
        if padding := -size % _ALIGNMENT:
            parts.append(bytes(padding))
        parts.append(part)
        place = struct.pack(f"<{1 + len(shape)}Q", size + padding, *shape)
        size += padding + nbytes
        return msgpack.ExtType._make((code, place))

    try:
        text = msgpack.packb(message, default=attach)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"cannot send this: {error}") from None
    body: list[Any] = []
    small = [_SIZE.pack(len(text)), text, bytes(-(_SIZE.size + len(text)) % _ALIGNMENT)]
    for part in parts:
        if type(part) in _SMALL_TYPES:
            small.append(part)
        else:
            body += b"".join(small), part
            small = []
    return [*body, b"".join(small)] if small else body


def decode(body: Bytes) -> Any:
    """The message, its arrays being views of `body`."""
    end = _SIZE.size + int.from_bytes(body[: _SIZE.size], "little")
    if end > len(body):
        raise InvalidRequest("the body is cut short, or is not a packed message")
    start = end + -end % _ALIGNMENT
    taken = start

    def view(code: int, place: bytes) -> Array:
        nonlocal taken
        offset, *shape = struct.unpack(f"<{len(place) // 8}Q", place)
        dtype = _DTYPE_OF_CODE[code]
        # Overlapping arrays would let a small body stand for a huge one.
        if len(shape) > 32 or offset % _ALIGNMENT or start + offset < taken:
            raise ValueError("arrays overlap or are not aligned")
        taken = start + offset + math.prod(shape) * dtype.itemsize
        return np.ndarray(shape, dtype, body, start + offset)

    return unpack(body[_SIZE.size : end], view)


def mismatch(media_type: str, theirs: str, ours: str) -> str:
    """Why a packed body of another version is refused. The first release named no version."""
    version = media_type.partition("version=")[2][:9] or "1"
    return (
        f"the {theirs} packs its messages in version {version}, and this {ours} in version {VERSION}: "
        "install the same release of replaybank on both"
    )


def require_decodable(parts: list[Bytes]) -> None:
    """Raises if `decode` would refuse these for having too many values."""
    unpack(parts[0][_SIZE.size :][: _SIZE.unpack_from(parts[0])[0]])


def unpack(text: Bytes, extension: Callable[[int, bytes], Any] = msgpack.ExtType) -> Any:
    """One msgpack value."""
    try:
        return msgpack.unpackb(text, ext_hook=extension, **({} if len(text) < _SMALL_BYTES else _bounds()))
    except (ValueError, TypeError, KeyError, OverflowError, struct.error) as error:
        raise InvalidRequest(f"the body is not valid msgpack: {str(error) or type(error).__name__}") from None


def _bounds() -> dict[str, Any]:
    """A byte of msgpack can stand for a Python object of a hundred."""
    values = 0

    def count(container: Any) -> Any:
        nonlocal values
        values += len(container) + 4
        if values > MAX_MESSAGE_VALUES:
            raise ValueError(f"it has over {MAX_MESSAGE_VALUES:,} values; send arrays as bytes")
        return container

    sizes = dict.fromkeys(("max_array_len", "max_map_len"), MAX_MESSAGE_VALUES)
    return {"list_hook": count, "object_hook": count, **sizes}
