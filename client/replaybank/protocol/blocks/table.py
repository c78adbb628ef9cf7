"""The blocks that a chunk's rows refer to: frames, or values of variable length. Each distinct one comes once."""

import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import cramjam
import numpy as np
from xxhash import xxh3_128_digest as digest_of

from ..arrays import Array
from ..errors import InvalidRequest
from ..limits import format_size
from .frames import LARGE_FRAME_BYTES, RAW_BLOCK, Stack, decode_frames, lz4_header

# `digest` is of the decoded bytes. A block as large as its frame is raw. With a `key`, which counts from 1 like the
# rows' references, the block is the frame XOR that earlier block.
ENTRY = np.dtype([("digest", "<u8", 2), ("size", "<i4"), ("key", "<i4")])
# Keys have digests of their own kind. So a frame that is stored as a difference never has to serve as a key.
KEY_SEED = 1

_ENTRY_BYTES = ENTRY.itemsize
_PIXEL = np.dtype(np.uint8)
_pack_entry = struct.Struct("<16sii").pack
_compress: Any = cramjam.lz4.compress_block
# The most of its size that a compressed frame may keep. A large raw one is read several times as fast as that.
_WORTH_IT, _WORTH_IT_IF_LARGE = 0.9, 0.4
_REST_FRAMES = 32  # How long a way of coding that did not pay is left untried.
_KEY_PAYS_AFTER = 4
_LOOK_FRAMES = 32
_BETTER_KEY = 0.7
_STILL = 0.25  # A frame that does not compress becomes a key if less than this share of its bytes has changed.


@dataclass(slots=True)
class BlockTable:
    entries: Array
    data: Array

    def to_message(self) -> list[Array]:
        return [self.entries.view(np.uint8), self.data]

    @classmethod
    def from_message(cls, message: Any) -> "BlockTable":
        match message:
            case [np.ndarray(ndim=1) as table, np.ndarray(ndim=1) as data] if table.dtype == data.dtype == np.uint8:
                if len(table) % ENTRY.itemsize == 0:
                    return cls(table.view(ENTRY), data)
        raise InvalidRequest("a block table is its entries and their data")

    def starts(self) -> Array:
        return np.concatenate([[0], self.entries["size"].cumsum(dtype=np.int64)])

    def frames(self, chosen: Array, starts: Array, frame_bytes: int) -> Array:
        """The decoded blocks at the sorted positions `chosen`, which must include their keys."""
        data, parts = self.data.data, [lz4_header(frame_bytes)]
        for start, stop in zip(starts[chosen].tolist(), starts[chosen + 1].tolist(), strict=True):
            header = stop - start | RAW_BLOCK * (stop - start == frame_bytes)
            parts += header.to_bytes(4, "little"), data[start:stop]  # type: ignore[arg-type]
        keys = self.entries["key"][chosen]
        return decode_frames(b"".join([*parts, bytes(4)]), np.searchsorted(chosen, keys), frame_bytes)


class Block(NamedTuple):
    digest: bytes
    data: Any
    key: "Block | None" = None


class BlockTableBuilder:
    """Gives each distinct value a number. With `frame_bytes` the values are frames."""

    def __init__(self, frame_bytes: int, max_bytes: float, *, compresses: bool) -> None:
        self._frame_bytes = frame_bytes
        self._max_bytes = max_bytes
        # Frames at one place in a row look alike.
        self._coders: defaultdict[int, _Coder | _Copier] = defaultdict(
            partial(_Coder, frame_bytes) if compresses else _Copier
        )
        self._numbers: dict[bytes, int] = {}
        self._blocks: list[Block] = []
        self._last_stacks: dict[tuple[str, Stack], list[bytes]] = {}  # Each camera's pixels and numbers.
        self._previous: dict[bytes, Block] = {}
        self.nbytes = 0

    def add_frames(self, frames: memoryview, first_place: int, places: int) -> list[int]:
        """`frames` cycle through `places` positions of a row."""
        size = self._frame_bytes
        starts = range(0, len(frames), size)
        return [self._add_frame(frames[at : at + size], first_place + at // size % places) for at in starts]

    def stack_packer(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], stack: Stack, place: int, camera: str
    ) -> Callable[[Array], bytes]:
        """From one row's value to its numbers as int32. It raises struct.error for another shape or dtype.

        Mostly a value is `camera`'s last stack, or that moved on by a frame, and comparing is quicker than hashing.
        """
        last, size = self._last_stacks.setdefault((camera, stack), [b"", b""]), stack.frame_bytes
        slides, newest_place = stack.inner == 1 and stack.outer > 1, place + stack.outer - 1
        pack_all, is_one_frame = struct.Struct(f"<{stack.frames}i").pack, stack.frames == 1

        def pack(value: Array) -> bytes:
            if value.shape != shape or value.dtype != dtype:
                raise struct.error
            previous, numbers = last
            if previous and value.flags.c_contiguous and previous.startswith(value):  # type: ignore[arg-type]
                return numbers
            data = value.tobytes()
            if slides and previous and data.startswith(memoryview(previous)[size:]):
                numbers = numbers[4:] + self._add_frame(memoryview(data)[-size:], newest_place).to_bytes(4, "little")
            elif is_one_frame:
                numbers = pack_all(self._add_frame(data, place))
            else:
                numbers = pack_all(*self.add_frames(stack.split(value), place, stack.frames))
            last[:] = data, numbers
            return numbers

        return pack

    def add_value(self, value: bytes) -> int:
        """0 stands for the empty value."""
        digest = digest_of(value)
        return self._numbers.get(digest) or (self._add(Block(digest, value)) if value else 0)

    def take(self, count: int) -> BlockTable:
        """The first `count` blocks. Call `clear` once they are safe."""
        numbers, blocks = self._numbers, self._blocks[:count]
        table = [_pack_entry(digest, len(data), numbers[key.digest] if key else 0) for digest, data, key in blocks]
        data = b"".join([block.data for block in blocks])
        return BlockTable(np.frombuffer(b"".join(table), ENTRY), np.frombuffer(data, np.uint8))

    def keep(self, count: int) -> None:
        self._forget_stacks()
        while len(self._blocks) > count:
            block = self._blocks.pop()
            self._numbers.pop(block.digest, None)
            self.nbytes -= len(block.data) + _ENTRY_BYTES

    def clear(self) -> None:
        # The next table's first stacks overlap this one's last, whose frames need not be compressed again.
        previous = {block.digest: block for block in self._blocks[-256:] if len(block.data) < self._frame_bytes}
        self._forget_stacks()
        self._numbers, self._blocks, self._previous, self.nbytes = {}, [], previous, 0

    def _forget_stacks(self) -> None:
        for last in self._last_stacks.values():
            last[0] = b""

    def _add_frame(self, frame: memoryview | bytes, place: int) -> int:
        digest = digest_of(frame)
        return self._numbers.get(digest) or self._add(
            self._previous.get(digest) or self._coders[place].encode(frame, digest)
        )

    def _add(self, block: Block) -> int:
        digest, data, key = block
        if len(data) > self._max_bytes:
            raise InvalidRequest(
                f"a value of {format_size(len(data))} is over the buffer's max_bytes of {format_size(self._max_bytes)}"
            )
        if key and key.digest not in self._numbers:
            self._add(key)
        self._blocks.append(block)
        self.nbytes += len(data) + _ENTRY_BYTES
        number = self._numbers[digest] = len(self._blocks)
        return number


class _Copier:
    def encode(self, frame: memoryview | bytes, digest: bytes) -> Block:
        return Block(digest, bytes(frame))


class _Coder:
    """Compresses a frame's XOR with an earlier one, the key: about a third of the size where the background stays.

    A key serves until the differences outgrow the average cost so far. Scrolling scenes fall back to plain LZ4, and
    noise to raw bytes.
    """

    def __init__(self, frame_bytes: int) -> None:
        self._most_bytes = frame_bytes * (_WORTH_IT_IF_LARGE if frame_bytes >= LARGE_FRAME_BYTES else _WORTH_IT)
        self._key: tuple[Block, Array, int] | None = None
        self._uses = self._spent = 0
        self._rest = 1  # One frame alone, as in a short append, is not worth a key.
        self._last_raw: bytes | None = None  # The last frame, if it did not compress.
        self._raw_frames = 0  # In a row.

    def encode(self, frame: memoryview | bytes, digest: bytes) -> Block:
        if self._key:
            key, pixels, key_size = self._key
            difference = _compress(np.frombuffer(frame, _PIXEL) ^ pixels, store_size=False)
            size = len(difference)
            if size < key_size and size < self._most_bytes and size * self._uses < self._spent:
                self._uses += 1
                self._spent += size
                if key_size == len(frame) and self._uses % _LOOK_FRAMES == 0:
                    self._look_for_background(frame, pixels, size)
                return Block._make((digest, difference, key))
            self._key, self._rest = None, _REST_FRAMES * (self._uses < _KEY_PAYS_AFTER)
        resting, self._rest = self._rest > 0, max(self._rest - 1, 0)
        if self._last_raw and resting:
            return self._raw(frame, digest)
        plain = _compress(frame, store_size=False)
        if len(plain) <= self._most_bytes:
            self._last_raw, self._raw_frames = None, 0
            return Block(digest, plain) if resting else self._begin_key(frame, digest, plain)
        if self._is_still(frame):
            return self._begin_key(frame, digest, bytes(frame))
        self._rest = min(self._raw_frames, _REST_FRAMES)
        return self._raw(frame, digest)

    def _look_for_background(self, frame: memoryview | bytes, key: Array, size: int) -> None:
        """A raw key is too dear to renew often. One without the things that move halves every later difference."""
        earlier, self._last_raw = np.frombuffer(self._last_raw or frame, _PIXEL), bytes(frame)
        pixels = np.frombuffer(frame, _PIXEL)
        background = np.where(earlier == pixels, pixels, key)
        if len(_compress(pixels ^ background, store_size=False)) < _BETTER_KEY * size and self._uses > _LOOK_FRAMES:
            stored = background.tobytes()
            self._key, self._uses = (Block(digest_of(stored, KEY_SEED), stored), background, len(stored)), 1
            self._spent = len(stored)

    def _raw(self, frame: memoryview | bytes, digest: bytes) -> Block:
        self._last_raw = bytes(frame)
        self._raw_frames += 1
        return Block(digest, self._last_raw)

    def _is_still(self, frame: memoryview | bytes) -> bool:
        if self._last_raw is None:
            return False
        changed = np.count_nonzero(np.frombuffer(frame, _PIXEL) != np.frombuffer(self._last_raw, _PIXEL))
        return int(changed) < _STILL * len(frame)

    def _begin_key(self, frame: memoryview | bytes, digest: bytes, stored: Any) -> Block:
        key, pixels = Block(digest_of(frame, KEY_SEED), stored), np.frombuffer(bytes(frame), _PIXEL)
        self._key, self._uses, self._spent = (key, pixels, len(stored)), 1, len(stored)
        if len(stored) == len(frame):
            self._last_raw, self._raw_frames = stored, 0
        return Block(digest, _compress(bytes(len(frame)), store_size=False), key)
