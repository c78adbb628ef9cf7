"""The blocks of a reply, from their files to the caller. The event loop never waits for the disk.

Few are read before the reply begins. Many are read piece by piece as it is sent, so they take no memory. A caller that
sees the files is told where large raw frames lie, and reads them itself.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.frames import LARGE_FRAME_BYTES, lz4_header
from replaybank.protocol.blocks.places import FRAME_IN_FILE, NOWHERE
from replaybank.protocol.errors import Damaged
from replaybank.protocol.messages import Delivery, Rows
from replaybank.protocol.recycling import recycled_bytes
from replaybank.protocol.wire import Bytes, Later

from ...core.storage.extents import EXTENT, Unread, extents_of
from ...persistence.files.blocks import BlockFiles
from ...persistence.files.log import Log
from ...persistence.files.shelf import BlockDamage, Shelf
from ...persistence.files.transfer import HEADER_BYTES
from ..waiters import PIECE_BYTES, Caller

logger = logging.getLogger("replaybank")

_FAULT_BYTES = 1024
# Frames go in their final order, repeats and blanks included, if at least this share of them must be sent raw anyway.
_IN_PLACE_SHARE = 0.75

_readers = ThreadPoolExecutor(8, "read")  # Of their own, so that no sync is ahead of them.


class _Fault(Later):
    """A reply that has begun cannot be refused any more, so it ends with this."""

    def __init__(self, name: str, files: BlockFiles) -> None:
        self._name, self._files = name, files
        self._text = b""

    def __len__(self) -> int:
        return _FAULT_BYTES

    def report(self, damage: BlockDamage) -> Damaged:
        story = f"{damage}; stop the server and run `replaybank salvage {self._name}`"
        logger.error("%s", story)
        self._files.series_of(damage.frame_bytes).note_damage(damage.place)
        self._text = story.encode(errors="replace")[:_FAULT_BYTES]
        return Damaged(story)

    async def pieces(self) -> AsyncIterator[Bytes]:
        yield self._text.ljust(_FAULT_BYTES, b"\0")


class _Stored(Later):
    """Blocks one after another or, with `framed_bytes`, as one LZ4 frame of blocks that decode to that size."""

    def __init__(self, shelf: Shelf, extents: Array, fault: _Fault, framed_bytes: int = 0) -> None:
        self._shelf, self._extents, self._fault, self._framed_bytes = shelf, extents, fault, framed_bytes
        self._head, self._foot = (lz4_header(framed_bytes), bytes(HEADER_BYTES)) if framed_bytes else (b"", b"")
        self._size = int(extents["size"].sum(dtype=np.int64)) + len(self._foot) * len(extents)

    def __len__(self) -> int:
        return len(self._head) + self._size + len(self._foot)

    async def read(self) -> Array:
        data = recycled_bytes(len(self))
        body = data[len(self._head) :][: self._size]
        data.data[: len(self._head)], data.data[len(self._head) + self._size :] = self._head, self._foot
        if self._size > PIECE_BYTES or not self._shelf.read_cached(self._extents, body, self._framed_bytes):
            try:
                await _in_thread(self._read_cold, self._extents, body, self._extents)
            except BlockDamage as damage:
                raise self._fault.report(damage) from None
        return data

    async def pieces(self) -> AsyncIterator[Bytes]:
        yield self._head
        ends = (self._extents["size"] + len(self._foot)).cumsum(dtype=np.int64)
        start, done, has_asked, has_failed = 0, 0, False, False
        while start < len(ends):
            stop = max(int(ends.searchsorted(done + PIECE_BYTES, "right")), start + 1)
            extents, piece = self._extents[start:stop], recycled_bytes(int(ends[stop - 1]) - done)
            if len(piece) > 4 * PIECE_BYTES or not self._shelf.read_cached(extents, piece, self._framed_bytes):
                try:
                    if not has_failed:
                        await _in_thread(self._read_cold, extents, piece, self._extents[: 0 if has_asked else None])
                except BlockDamage as damage:
                    self._fault.report(damage)
                    has_failed = True
                has_asked = True
                if has_failed:
                    piece[:] = 0  # It may hold another reply's bytes.
            yield piece.data
            start, done = stop, done + len(piece)
            await asyncio.sleep(0)
        yield self._foot

    def _read_cold(self, extents: Array, out: Array, wanted_soon: Array) -> None:
        self._shelf.ask_for(wanted_soon)
        self._shelf.read(extents, out, self._framed_bytes)


async def load_blocks(rows: Rows, log: Log, name: str, caller: Caller) -> None:
    """Puts `Blocks` in the place of each `Unread`. Raises Damaged if one that is read now is."""
    fault, delivery = _Fault(name, log.blocks), Delivery()
    sees_files = caller.takes_pieces and caller.proof is not None and caller.proof == log.disk.proof
    # All are laid out before the first wait, in which their files could be removed.
    rows["blocks"] = [_lay_out(each, log.blocks.shelf(each.frame_bytes), fault, sees_files) for each in rows["blocks"]]
    stored = [(blocks, key) for blocks in rows["blocks"] for key in ("data", "in_place") if key in blocks]
    if caller.takes_pieces and sum(len(blocks[key]) for blocks, key in stored) > PIECE_BYTES:
        delivery["fault"] = fault  # type: ignore[typeddict-item]
    else:
        for blocks, key in stored:
            blocks[key] = await blocks[key].read()
    if any("in_files" in blocks for blocks in rows["blocks"]):
        delivery["folder"] = os.fsencode(log.directory)
    elif "fault" in delivery and log.disk.proof and not sees_files:
        delivery["proof_in"] = os.fsencode(log.disk.path)
    if delivery:
        rows["delivery"] = delivery


def _lay_out(unread: Unread, shelf: Shelf, fault: _Fault, sees_files: bool) -> dict[str, Any]:
    frame_bytes, table, numbers = unread
    entries, extents = table.entries, extents_of(table)
    if not frame_bytes:
        return {"coding": "values", "data": _Stored(shelf, extents, fault), "index": entries["size"]}
    blocks: dict[str, Any] = {}
    is_raw = entries["size"] == frame_bytes
    raw_count, reads_itself = np.count_nonzero(is_raw), sees_files and frame_bytes >= LARGE_FRAME_BYTES
    if raw_count and (reads_itself or raw_count >= _IN_PLACE_SHARE * len(numbers)):
        places = np.flatnonzero(np.concatenate([[False], is_raw])[numbers])
        chosen = numbers[places] - 1
        if reads_itself and len(places):
            frames = np.zeros(len(numbers), FRAME_IN_FILE)
            frames["place"] = NOWHERE
            frames["digest"][places], frames["place"][places] = entries["digest"][chosen], extents["place"][chosen]
            blocks["in_files"], blocks["frame_bytes"] = frames.view(np.uint8), frame_bytes
        elif len(places):
            in_place = np.zeros(len(numbers), EXTENT)
            in_place["place"], in_place["size"] = NOWHERE, frame_bytes
            in_place[places] = extents[chosen]
            blocks["in_place"] = _Stored(shelf, in_place, fault)
        numbers[places] = 0
        entries, extents = _still_needed(entries, extents, numbers)
    if (entries["size"] < frame_bytes).any():
        return blocks | {"coding": "lz4", "data": _Stored(shelf, extents, fault, frame_bytes), "index": entries["key"]}
    return blocks | {"coding": "raw", "data": _Stored(shelf, extents, fault), "index": entries["size"]}


def _still_needed(entries: Array, extents: Array, numbers: Array) -> tuple[Array, Array]:
    """The blocks that `numbers` refer to, with their keys. Those are numbered anew."""
    if not numbers.any():
        return entries[:0], extents[:0]
    is_needed = np.zeros(len(entries) + 1, bool)
    is_needed[numbers] = True
    is_needed[entries["key"][is_needed[1:]]] = True
    is_needed[0] = False
    renumbered, entries = is_needed.cumsum(), entries[is_needed[1:]]
    numbers[:], entries["key"] = renumbered[numbers], renumbered[entries["key"]]
    return entries, extents[is_needed[1:]]


async def _in_thread(function: Callable[..., None], *arguments: Any) -> None:
    await asyncio.get_running_loop().run_in_executor(_readers, function, *arguments)
