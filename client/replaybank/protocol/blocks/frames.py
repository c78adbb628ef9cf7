"""Cutting a large field into frames, and putting decoded frames together again."""

import math
import struct
import threading
from typing import Any, NamedTuple

import cramjam
import numpy as np
import xxhash

from ..arrays import Array
from ..errors import InvalidRequest

_MIN_FIELD_BYTES = 1024
_MIN_FRAME_BYTES = 256
_MAX_FRAME_BYTES = 2**22  # The largest block of the LZ4 frame format.
_MAX_CHANNELS = 32
_MAX_FRAMES = 4096
_SCRATCH_BYTES = 2**27
_BYTE_SHIFTS = np.array([[0], [8], [16], [24]], np.uint32)

LARGE_FRAME_BYTES = 2**13  # From here on, a system call for each raw frame costs a learner less than the socket does.
RAW_BLOCK = 2**31  # In a block's header: its bytes are not compressed.


class _Scratch(threading.local):
    """Memory that is used again: the system takes as long to provide fresh pages as decoding takes to fill them."""

    kept = np.empty(0, np.uint8)

    def take(self, size: int) -> Array:
        if size > _SCRATCH_BYTES:
            return np.empty(size, np.uint8)
        if size > len(self.kept):
            self.kept = np.empty(size * 5 // 4, np.uint8)
        return self.kept[:size]


_scratch = _Scratch()


class Stack(NamedTuple):
    """A field's bytes as `[outer, frame_bytes, inner]`. `inner` is above 1 where the stack axis comes last."""

    outer: int
    frame_bytes: int
    inner: int

    @property
    def frames(self) -> int:
        return self.outer * self.inner

    def split(self, values: Array) -> memoryview:
        """The frames of one value or of many, one after another."""
        if values.dtype != np.uint8:
            values = values.ravel().view(np.uint8)
        if self.inner == 4:  # The usual case. Shifting whole words is twice as fast as copying single bytes.
            words = values.ravel().view("<u4").reshape(-1, 1, self.frame_bytes)
            values = (words >> _BYTE_SHIFTS).astype(np.uint8)
        elif self.inner > 1:
            values = values.reshape(-1, self.frame_bytes, self.inner).transpose(0, 2, 1)
        return values.ravel().data

    def join(self, frames: Array) -> Array:
        """The inverse of `split`, up to the shape."""
        if self.inner == 1:
            return frames
        planes = frames.reshape(-1, self.inner, self.frame_bytes)
        if self.inner == 4:
            words = planes[:, 3].astype("<u4")
            for plane in (2, 1, 0):
                words <<= 8
                words |= planes[:, plane]
            return words.view(np.uint8)
        # Plane by plane is three times as fast as NumPy's transposing copy.
        return np.stack([planes[:, plane] for plane in range(self.inner)], axis=-1)


def stack_of(shape: tuple[int, ...], itemsize: int = 1) -> Stack | None:
    """How a new field splits, from its shape alone. A poor guess costs space, never correctness.

    Storage format 1 did not record the result for its uint8 fields, so its migration needs that rule to stay.
    """
    size = math.prod(shape) * itemsize
    if size < _MIN_FIELD_BYTES:
        return None
    inner, axes = 1, 2
    if len(shape) >= 3 and shape[-1] <= _MAX_CHANNELS and shape[-1] < min(shape[-3:-1]):
        stays_whole = shape[-1] == 3 or itemsize > 1  # An RGB image, or one whose channels are wider than a byte.
        inner, axes = (1 if stays_whole else shape[-1]), 3
    least = _MIN_FRAME_BYTES if itemsize == 1 else _MIN_FIELD_BYTES
    while (frame_bytes := math.prod(shape[-axes:]) * itemsize // inner) < least or size // frame_bytes > _MAX_FRAMES:
        inner, axes = 1, axes + (inner == 1)
    for pieces in range(1, _MAX_FRAMES):
        if frame_bytes % (pieces * itemsize) == 0 and frame_bytes // pieces <= _MAX_FRAME_BYTES:
            return Stack(size // (frame_bytes // pieces * inner), frame_bytes // pieces, inner)
    return None


def checked_stack(sizes: Any, field_bytes: int) -> Stack:
    match sizes:
        case [int(outer), int(frame_bytes), int(inner)] if min(sizes) > 0 and math.prod(sizes) == field_bytes:
            if _MIN_FRAME_BYTES <= frame_bytes <= _MAX_FRAME_BYTES and inner <= _MAX_CHANNELS:
                return Stack(outer, frame_bytes, inner)
    raise InvalidRequest("a packed schema's frames do not make up their field")


def lz4_header(frame_bytes: int) -> bytes:
    """The start of an LZ4 frame of independent blocks. The decoder sizes its buffers by it, so it asks for no more."""
    size_code = next(code for code in range(4, 8) if frame_bytes <= 2 ** (8 + 2 * code))
    descriptor = bytes([0x60, size_code << 4])
    return struct.pack("<I2sB", 0x184D2204, descriptor, xxhash.xxh32_intdigest(descriptor) >> 8 & 0xFF)


def decode_frames(lz4: bytes | Array, keys: Array, frame_bytes: int) -> Array:
    """All blocks of one LZ4 frame, in one call. Block i is a difference from block `keys[i] - 1`, unless that is -1.

    The result lasts until this thread's next call.
    """
    frames, masks = _scratch.take(2 * len(keys) * frame_bytes).reshape(2, len(keys), frame_bytes)
    try:
        decoded = cramjam.lz4.decompress_into(lz4, frames.reshape(-1))  # type: ignore[arg-type]
    except cramjam.DecompressionError as error:
        raise InvalidRequest(f"a compressed frame is damaged: {error}") from None
    if decoded != frames.size:
        raise InvalidRequest("a compressed frame is damaged: it has the wrong length")
    if keys.any():
        frames.take(keys - 1, axis=0, out=masks, mode="wrap")
        masks[keys == 0] = 0
        frames ^= masks
    return frames
