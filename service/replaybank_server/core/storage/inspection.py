"""Checking a packed chunk's blocks. A damaged one often decodes without an error, to wrong pixels."""

import itertools
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_128_digest as digest_of

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.table import KEY_SEED, BlockTable
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import Group

from ..kernels import Bytes, Ints, kernel
from .extents import EXTENT, extents_of

_SLICE_BYTES = 2**19
_RAW_SLICE_BYTES = 2**22


def inspect(chunk: Chunk) -> Iterator[None]:
    """Raises unless every reference leads to a sound block. Yields several times a millisecond, so others can run."""
    check_carried(chunk)
    for group, table in zip(chunk.schema.groups, chunk.blocks, strict=True):
        if group.frame_bytes:
            yield from _check_frames(table, group.frame_bytes)
        else:
            _check_values(table, chunk.references(group), group)


def check_carried(chunk: Chunk) -> None:
    """For one that carries its blocks' bytes."""
    _check_structure(chunk)
    for table in chunk.blocks:
        _require(table.entries["size"].sum(dtype=np.int64) == len(table.data), "the sizes do not add up")


def check_placed(chunk: Chunk) -> None:
    _check_structure(chunk)
    for table in chunk.blocks:
        check_extents(table)


def check_extents(table: BlockTable) -> None:
    _require(len(table.data) == len(table.entries) * EXTENT.itemsize, "the places do not add up")
    extents = extents_of(table)
    _require(bool(((extents["size"] == table.entries["size"]) & (extents["place"] >= 0)).all()), "it has no place")


def _check_structure(chunk: Chunk) -> None:
    """What the pool's kernels, which check no bounds, rely on."""
    for group, table in zip(chunk.schema.groups, chunk.blocks, strict=True):
        sizes, keys, references = table.entries["size"], table.entries["key"], chunk.references(group)
        _require(bool((sizes > 0).all()), "a block is empty")
        _require(bool(((references >= 0) & (references <= len(sizes))).all()), "a row refers to no block")
        _require(bool(((keys >= 0) & (keys <= np.arange(len(keys)))).all()), "a key does not come first")
        _require(not keys[keys[keys > 0] - 1].any(), "a key has a key")
        _require(not keys[sizes >= group.frame_bytes].any(), "a raw block has a key")
        _require(not group.frame_bytes or bool((sizes <= group.frame_bytes).all()), "a block is larger than its frame")


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise InvalidRequest(f"a block of this append is damaged: {fault}")


def _check_frames(table: BlockTable, frame_bytes: int) -> Iterator[None]:
    starts, is_key = table.starts(), np.zeros(len(table.entries) + 1, bool)
    is_key[table.entries["key"]] = True
    _require(_have_length(table.data, starts, frame_bytes), "a frame has the wrong length")
    is_raw = len(table.data) == len(table.entries) * frame_bytes
    step = max((_RAW_SLICE_BYTES if is_raw else _SLICE_BYTES) // frame_bytes, 1)
    for first in range(0, len(table.entries), step):
        if first:
            yield
        keys = table.entries["key"][first : first + step]
        chosen = np.concatenate([np.unique(keys[(keys > 0) & (keys <= first)]) - 1, np.arange(len(keys)) + first])
        entries = table.entries[chosen]
        if (entries["size"] == frame_bytes).all():
            frames, bounds = table.data.data, starts[chosen].tolist()
        else:
            frames = table.frames(chosen, starts, frame_bytes).reshape(-1).data
            bounds = range(0, len(frames), frame_bytes)
        views = [frames[at : at + frame_bytes] for at in bounds]
        found = np.frombuffer(b"".join(map(digest_of, views)), "<u8").reshape(-1, 2)
        # A key that no block uses can remain from a step that was refused, so any mismatch may be one.
        for i in np.flatnonzero((found != entries["digest"]).any(axis=1) | is_key[chosen + 1]):
            is_sound_key = not entries["key"][i] and digest_of(views[i], KEY_SEED) == entries["digest"][i].tobytes()
            _require(is_sound_key, "a frame does not match its checksum")


def _check_values(table: BlockTable, references: Array, group: Group) -> None:
    starts = table.starts()
    sizes = np.diff(starts, prepend=0)
    for place, column in enumerate(group.columns):
        _require(not (sizes[references[:, place]] % column.field.nbytes).any(), f"'{column.name}' has part of an item")
    data, bounds = table.data.data, starts.tolist()
    digests = b"".join([digest_of(data[start:stop]) for start, stop in itertools.pairwise(bounds)])
    _require(digests == table.entries["digest"].tobytes(), "a value does not match its checksum")


@kernel
def _have_length(data: Bytes, starts: Ints, frame_bytes: int) -> bool:
    """Whether each LZ4 block decodes to one frame. In a joined decode a short one could hide behind a long one."""
    for block in range(len(starts) - 1):
        at, stop = starts[block], starts[block + 1]
        if stop - at == frame_bytes:
            continue
        length = np.int64(0)
        while at < stop:
            token = data[at]
            at += 1
            for is_match in (False, True):
                run = np.int64(token & 15 if is_match else token >> 4)
                at += 2 * is_match  # The offset.
                more = run == 15
                while more and at < stop:
                    run += data[at]
                    more = data[at] == 255
                    at += 1
                length += run + 4 * is_match
                at += 0 if is_match else run
                if at >= stop:
                    break
        if length != frame_bytes or at != stop:
            return False
    return True
