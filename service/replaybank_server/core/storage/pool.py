"""One reference-counted copy of each distinct block, found by its digest.

A block is a chain of equal cells. Any free cell fits any block, so memory does not fragment and nothing is moved.
The index grows by linear hashing, one bucket at a time, so it never pauses to resize. Handles and cells count from 1.
"""

from typing import Annotated, Any

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.frames import RAW_BLOCK, lz4_header
from replaybank.protocol.blocks.table import ENTRY, BlockTable
from replaybank.protocol.messages import Blocks
from replaybank.protocol.schema.schema import Group

from ..kernels import Bytes, BytesOut, Ints, IntsOut, copy_bytes, helper, kernel, prefetch, reads, writes
from .memory import reserve

# `chain` leads to the bucket's next block, or the next unused handle. `number` is scratch space, and 0 between calls.
BLOCK = np.dtype(
    [("digest", "u8", 2), *((name, "i4") for name in ("size", "key", "cell", "uses", "chain", "number"))], align=True
)
# `top` is the highest ever used. Buckets `[0, round + split)` exist; those below `split` use one more bit of the hash.
_COUNTS = ("blocks", "bytes", "top_handle", "unused_handle", "top_cell", "free_cells", "cursor", "round", "split")
STATE = np.dtype([(name, "i8") for name in _COUNTS])

_FREE, _LAST = 0, -1
_SPARE = 16  # With one cell in this many kept free, the search for one stays short.
_BLOCK_BYTES = BLOCK.itemsize + 4
_MOST = 2**31 - 2


class Pool:
    """The blocks of one group of columns. `references` is that group's part of the ring, and 0 there means none."""

    def __init__(self, group: Group, references: Array, limit: int) -> None:
        self.group = group
        self.references = references
        cell = 64 << max(group.frame_bytes.bit_length() - 14, 0)
        # Address space for the worst case, in which every frame has a key of its own. Pages come as they are used.
        blocks = min(2 * references.size + 1, limit // cell + 1, _MOST)
        cells = blocks * -(-group.frame_bytes // cell) if group.frame_bytes else _MOST
        self._blocks = reserve(blocks + 1, BLOCK)
        self._buckets = reserve(blocks + 1, np.int32)
        self._cells = reserve((min(cells, limit // cell + 1, _MOST) + 1, cell), np.uint8)
        self._next_cell = reserve(len(self._cells), np.int32)
        self._state = np.zeros(1, STATE)
        self._state["round"] = 1
        self._arrays = self._state, self._blocks, self._buckets, self._next_cell

    @property
    def blocks(self) -> int:
        return self._state["blocks"].item()

    @property
    def referenced_bytes(self) -> int:
        """The blocks' sizes, counted once for each reference from a row."""
        return self._state["bytes"].item()

    @property
    def used_bytes(self) -> int:
        return self._cost(self._state["top_cell"].item() - self._state["free_cells"].item(), self.blocks)

    @property
    def resident_bytes(self) -> int:
        return self._cost(self._state["top_cell"].item(), self._state["top_handle"].item())

    def most_bytes_for(self, table: BlockTable | None) -> int:
        if table is None:
            return 0
        return self._cost(len(table.data) // self._cells.shape[1] + len(table.entries), len(table.entries))

    def acquire(self, slots: Array, start: int, stop: int, table: BlockTable) -> None:
        """Turns the numbers in columns `[start, stop)` of `slots`, which refer to a checked `table`, into handles."""
        references = self.references[slots, start:stop].reshape(-1)
        _acquire(*self._arrays, self._cells, table.entries, table.starts(), table.data, references)
        self.references[slots, start:stop] = references.reshape(len(slots), stop - start)

    def release(self, slots: Array, start: int = 0, stop: int | None = None) -> None:
        _release(*self._arrays, self.references[slots, start:stop].reshape(-1))

    def freed_by(self, slots: Array) -> Array:
        """How many bytes each row would free if they were released in this order."""
        freed = np.zeros(len(slots), np.int64)
        _count_freed(self._blocks, self.references, slots, self._cells.shape[1], freed)
        return freed

    def sizes(self, handles: Array) -> Array:
        return self._blocks["size"][handles]

    def digests(self, handles: Array) -> Array:
        """The first half of each block's, and 0 for none."""
        return self._blocks["digest"][handles, 0]

    def export(self, references: Array) -> BlockTable:
        """The distinct blocks of a flat array of handles, which become numbers in the table."""
        handles, entries = self._number(references)
        return BlockTable(entries, self._copy(handles, entries, framed=False))

    def reply(self, references: Array) -> Blocks:
        """As `export`, in the form that the client decodes fastest: compressed frames make one LZ4 frame."""
        handles, entries = self._number(references)
        sizes, frame_bytes = entries["size"], self.group.frame_bytes
        if frame_bytes and len(sizes) and sizes.min() < frame_bytes:
            return {"coding": "lz4", "data": self._copy(handles, entries, framed=True), "index": entries["key"]}
        data = self._copy(handles, entries, framed=False)
        return {"coding": "raw" if frame_bytes else "values", "data": data, "index": sizes}

    def _number(self, references: Array) -> tuple[Array, Array]:
        most = min(2 * len(references), self.blocks)
        handles, entries = np.empty(most, np.int32), np.empty(most, ENTRY)
        count = _number(self._blocks, references, handles, entries)
        return handles[:count], entries[:count]

    def _copy(self, handles: Array, entries: Array, *, framed: bool) -> Array:
        header = lz4_header(self.group.frame_bytes) if framed else b""
        data = np.empty(len(header) + int(entries["size"].sum(dtype=np.int64)) + 4 * (len(handles) + 1) * framed, "u1")
        data.data[: len(header)] = header
        _copy(self._blocks, self._next_cell, self._cells, handles, self.group.frame_bytes * framed, data[len(header) :])
        return data

    def _cost(self, cells: int, blocks: int) -> int:
        return cells * (self._cells.shape[1] + 4) + blocks * _BLOCK_BYTES


_State = Annotated[Array, writes(STATE)]
_Blocks = Annotated[Array, writes(BLOCK)]
_Handles = Annotated[Array, writes("i4")]
_Cells = Annotated[Array, writes("u1", 2)]


@helper
def _bucket(state: Any, digest: Any) -> int:
    low_bits = np.int64(digest[0] >> np.uint64(1))
    bucket = low_bits & (state["round"] - 1)
    return low_bits & (2 * state["round"] - 1) if bucket < state["split"] else bucket


@helper
def _find(state: Any, blocks: Array, buckets: Array, digest: Any) -> int:
    handle = buckets[_bucket(state, digest)]
    while handle and (blocks[handle]["digest"][0] != digest[0] or blocks[handle]["digest"][1] != digest[1]):
        handle = blocks[handle]["chain"]
    return handle


@helper
def _index(state: Any, blocks: Array, buckets: Array, handle: int) -> None:
    """Puts a block in its bucket. If there are now more blocks than buckets, splits one."""
    blocks[handle]["chain"] = 0
    if state["blocks"] > state["round"] + state["split"]:
        blocks[handle]["chain"], buckets[state["split"]] = buckets[state["split"]], 0
        state["split"] += 1
        if state["split"] == state["round"]:
            state["round"], state["split"] = 2 * state["round"], 0
    while handle:
        bucket, following = _bucket(state, blocks[handle]["digest"]), blocks[handle]["chain"]
        blocks[handle]["chain"], buckets[bucket] = buckets[bucket], handle
        handle = following


@helper
def _write(state: Any, next_cell: Array, cells: Array, data: Array, start: int, stop: int) -> int:
    """Copies bytes into free cells and returns the first."""
    size, first, previous = cells.shape[1], 0, 0
    for at in range(start, stop, size):
        if state["free_cells"] * _SPARE <= state["top_cell"] and state["top_cell"] + 1 < len(cells):
            state["top_cell"] += 1
            cell = state["top_cell"]
        else:
            cell = state["cursor"]
            while cell == 0 or next_cell[cell] != _FREE:
                cell = cell + 1 if cell < state["top_cell"] else 1
            state["cursor"] = cell
            state["free_cells"] -= 1
        copy_bytes(cells, cell * size, data, at, min(size, stop - at))
        next_cell[previous], next_cell[cell] = cell, _LAST
        first, previous = first or cell, cell
    return first


@kernel
def _acquire(
    states: _State,
    blocks: _Blocks,
    buckets: _Handles,
    next_cell: _Handles,
    cells: _Cells,
    entries: Annotated[Array, reads(ENTRY)],
    starts: Ints,
    data: Bytes,
    references: _Handles,
) -> None:
    state = states[0]
    handles = np.zeros(len(entries) + 1, np.int32)
    for place in range(len(references)):
        wanted = references[place]
        while wanted and not handles[wanted]:
            number = wanted
            handles[number] = _find(state, blocks, buckets, entries[number - 1]["digest"])
            key = entries[number - 1]["key"]
            if not handles[number] and key and not handles[key]:  # A new block's key goes in first.
                number, key = key, 0
                handles[number] = _find(state, blocks, buckets, entries[number - 1]["digest"])
            if handles[number]:
                continue
            handle = state["unused_handle"] or state["top_handle"] + 1
            block, entry = blocks[handle], entries[number - 1]
            state["unused_handle"], state["top_handle"] = block["chain"], max(state["top_handle"], handle)
            state["blocks"] += 1
            block["digest"][0], block["digest"][1] = entry["digest"][0], entry["digest"][1]
            block["size"], block["key"], block["uses"] = entry["size"], handles[key], 0
            block["cell"] = _write(state, next_cell, cells, data, starts[number - 1], starts[number])
            blocks[handles[key]]["uses"] += key != 0
            _index(state, blocks, buckets, handle)
            handles[number] = handle
        references[place] = handles[wanted]
        blocks[handles[wanted]]["uses"] += wanted != 0
        state["bytes"] += blocks[handles[wanted]]["size"]


@kernel
def _release(states: _State, blocks: _Blocks, buckets: _Handles, next_cell: _Handles, references: _Handles) -> None:
    state = states[0]
    for handle in references:
        state["bytes"] -= blocks[handle]["size"]
        while handle:
            block = blocks[handle]
            block["uses"] -= 1
            if block["uses"]:
                break
            bucket = _bucket(state, block["digest"])
            other = buckets[bucket]
            if other == handle:
                buckets[bucket] = block["chain"]
            else:
                while blocks[other]["chain"] != handle:
                    other = blocks[other]["chain"]
                blocks[other]["chain"] = block["chain"]
            cell = block["cell"]
            while cell != _LAST:
                following, next_cell[cell] = next_cell[cell], _FREE
                state["free_cells"] += 1
                cell = following
            block["chain"], state["unused_handle"] = state["unused_handle"], handle
            state["blocks"] -= 1
            handle = block["key"]


@kernel
def _count_freed(
    blocks: _Blocks, references: Annotated[Array, reads("i4", 2, "A")], slots: Ints, cell_bytes: int, freed: IntsOut
) -> None:
    for i in range(len(slots)):
        for place in range(references.shape[1]):
            handle = references[slots[i], place]
            while handle:
                block = blocks[handle]
                block["number"] += 1
                if block["number"] < block["uses"]:
                    break
                freed[i] += -(-block["size"] // cell_bytes) * (cell_bytes + 4) + _BLOCK_BYTES
                handle = block["key"]
    for slot in slots:
        for place in range(references.shape[1]):
            block = blocks[references[slot, place]]
            block["number"] = blocks[block["key"]]["number"] = 0


@kernel
def _number(blocks: _Blocks, references: _Handles, handles: _Handles, entries: Annotated[Array, writes(ENTRY)]) -> int:
    for handle in references:
        prefetch(blocks, handle * blocks.itemsize)
    count = 0
    for i in range(len(references)):
        for handle in (blocks[references[i]]["key"], references[i]):
            block = blocks[handle]
            if handle and not block["number"]:
                entry, handles[count] = entries[count], handle
                entry["digest"][0], entry["digest"][1] = block["digest"][0], block["digest"][1]
                entry["size"], entry["key"] = block["size"], blocks[block["key"]]["number"]
                block["number"] = count = count + 1
        references[i] = blocks[references[i]]["number"]
    for i in range(count):
        blocks[handles[i]]["number"] = 0
    return count


@kernel
def _copy(
    blocks: _Blocks, next_cell: _Handles, cells: _Cells, handles: _Handles, framed_bytes: int, out: BytesOut
) -> None:
    """With `framed_bytes`, the size of a decoded block, each gets the header that it has in an LZ4 frame."""
    size, framed, at = cells.shape[1], framed_bytes > 0, 0
    for i in range(len(handles) + framed):  # A header of zeros ends an LZ4 frame.
        left, cell = (blocks[handles[i]]["size"], blocks[handles[i]]["cell"]) if i < len(handles) else (0, 0)
        if i + 4 < len(handles):
            ahead = blocks[handles[i + 4]]["cell"]
            prefetch(next_cell, ahead * 4)
            for line in range(4):
                prefetch(cells, ahead * size + line * 64)
        if framed:
            header = left | RAW_BLOCK * (left == framed_bytes)
            for byte in range(4):
                out[at + byte] = header >> 8 * byte & 0xFF
            at += 4
        while left:
            run = 1
            while next_cell[cell + run - 1] == cell + run:
                run += 1
            length = min(run * size, left)
            copy_bytes(out, at, cells, cell * size, length)
            at, left, cell = at + length, left - length, next_cell[cell + run - 1]
