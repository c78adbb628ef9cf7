"""The index of a group's blocks: one reference-counted entry for each distinct one, found by its digest.

The index grows by linear hashing, one bucket at a time, so it never pauses to resize. Handles count from 1.
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.places import NOWHERE, OFFSET_BITS
from replaybank.protocol.blocks.table import ENTRY, BlockTable
from replaybank.protocol.schema.schema import Group

from ..kernels import Ints, IntsOut, helper, kernel, prefetch, reads, writes
from .extents import EXTENT, MOST_FILES, extents_of, placed_table
from .memory import reserve

# `chain` leads to the bucket's next block, or the next unused handle. `number` is scratch space, and 0 between calls.
_SMALL = ("size", "key", "uses", "chain", "number")
BLOCK = np.dtype([("digest", "u8", 2), ("place", "i8"), ("checksum", "u4"), *((name, "i4") for name in _SMALL)])
# `top` is the highest ever used. Buckets `[0, round + split)` exist; those below `split` use one more bit of the hash.
_COUNTS = ("blocks", "stored", "referenced", "top_handle", "unused_handle", "round", "split")
STATE = np.dtype([(name, "i8") for name in _COUNTS])

BYTES_PER_BLOCK = BLOCK.itemsize + 4
_MOST = 2**31 - 2
_SLICE = 2**16


class Matched(NamedTuple):
    """A placed table, but for the blocks that are NOWHERE yet. `sources` has their positions in the table given."""

    table: BlockTable
    sources: Array


class Pool:
    """`references` is the group's part of the ring, and 0 there means none."""

    def __init__(self, group: Group, references: Array, most_blocks: int) -> None:
        self.group = group
        self.references = references
        # Address space for the worst case, in which every frame has a key of its own. Pages come as they are used.
        handles = min(2 * references.size, most_blocks, _MOST - 2) + 3
        self._blocks = reserve(handles, BLOCK)
        self._buckets = reserve(handles, np.int32)
        self.live_bytes = reserve(MOST_FILES, np.int64)  # In each file.
        self._state = np.zeros(1, STATE)
        self._state["round"] = 1
        self._arrays = self._state, self._blocks, self._buckets, self.live_bytes

    @property
    def blocks(self) -> int:
        return self._state["blocks"].item()

    @property
    def handles(self) -> int:
        return self._state["top_handle"].item() + 1

    @property
    def file_bytes(self) -> int:
        return self._state["stored"].item()

    @property
    def referenced_bytes(self) -> int:
        """The blocks' sizes, counted once for each reference from a row."""
        return self._state["referenced"].item()

    def match(self, table: BlockTable, references: Array, damaged: Array) -> Matched:
        """What a flat array of `references` needs of a checked table, which they then refer to. Changes no block.

        A block that needs one of the `damaged` places counts as new, and its new place will serve the older rows too.
        """
        most = 2 * len(table.entries)  # One that is stored already may have another key.
        entries, extents, sources = np.empty(most, ENTRY), np.empty(most, EXTENT), np.empty(most, np.int64)
        count, new = _match(*self._arrays[:3], table.entries, damaged, references, entries, extents, sources)
        return Matched(placed_table(entries[:count], extents[:count]), sources[:new])

    def acquire(self, slots: Array, start: int, stop: int, table: BlockTable) -> None:
        """Turns the numbers in columns `[start, stop)` of `slots`, which refer to a placed `table`, into handles."""
        references = self.references[slots, start:stop].reshape(-1)
        _acquire(*self._arrays, table.entries, extents_of(table), references)
        self.references[slots, start:stop] = references.reshape(len(slots), stop - start)

    def release(self, slots: Array, start: int = 0, stop: int | None = None) -> None:
        _release(*self._arrays, self.references[slots, start:stop].reshape(-1))

    def freed_by(self, slots: Array) -> Array:
        """How many bytes each row would free if they were released in this order."""
        freed = np.zeros(len(slots), np.int64)
        _count_freed(self._blocks, self.references, slots, freed)
        return freed

    def sizes(self, handles: Array) -> Array:
        return self._blocks["size"][handles]

    def digests(self, handles: Array) -> Array:
        """The first half of each block's, and 0 for none."""
        return self._blocks["digest"][handles, 0]

    def export(self, references: Array) -> BlockTable:
        """The distinct blocks of a flat array of handles, which become numbers in the table."""
        most = min(2 * len(references), self.blocks)
        entries, extents = np.empty(most, ENTRY), np.empty(most, EXTENT)
        count = _export(self._blocks, references, entries, extents)
        return placed_table(entries[:count], extents[:count])

    def all_extents(self) -> Iterator[Array]:
        """In slices."""
        for start in range(0, self.handles, _SLICE):
            blocks = self._blocks[start : min(start + _SLICE, self.handles)]
            yield _extents(blocks[blocks["uses"] > 0])

    def in_files(self, files: Array, start: int, stop: int) -> BlockTable:
        """The blocks with a handle in `[start, stop)` that lie in these files, in order. Their keys are left out."""
        blocks = self._blocks[start:stop]
        blocks = blocks[(blocks["uses"] > 0) & np.isin(blocks["place"] >> OFFSET_BITS, files)]
        blocks = blocks[blocks["place"].argsort()]
        entries = np.zeros(len(blocks), ENTRY)
        entries["digest"], entries["size"] = blocks["digest"], blocks["size"]
        return placed_table(entries, _extents(blocks))

    def move(self, table: BlockTable, places: Array) -> None:
        """Those of the blocks that are still where the table has them lie at `places` now."""
        _move(*self._arrays, table.entries, extents_of(table), places)


def _extents(blocks: Array) -> Array:
    return blocks[["place", "size", "checksum"]].astype(EXTENT)


_State = Annotated[Array, writes(STATE)]
_Blocks = Annotated[Array, writes(BLOCK)]
_Handles = Annotated[Array, writes("i4")]
_Entries = Annotated[Array, reads(ENTRY)]
_EntriesOut = Annotated[Array, writes(ENTRY)]
_Extents = Annotated[Array, reads(EXTENT)]
_ExtentsOut = Annotated[Array, writes(EXTENT)]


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
def _insert(state: Any, blocks: Array, buckets: Array, digest: Any) -> int:
    """An empty block. If there are now more blocks than buckets, one is split."""
    new = state["unused_handle"] or state["top_handle"] + 1
    block = blocks[new]
    state["unused_handle"], state["top_handle"] = block["chain"], max(state["top_handle"], new)
    state["blocks"] += 1
    block["digest"][0], block["digest"][1] = digest[0], digest[1]
    block["size"], block["key"], block["chain"] = 0, 0, 0
    if state["blocks"] > state["round"] + state["split"]:
        block["chain"], buckets[state["split"]] = buckets[state["split"]], 0
        state["split"] += 1
        if state["split"] == state["round"]:
            state["round"], state["split"] = 2 * state["round"], 0
    handle = new
    while handle:
        bucket, following = _bucket(state, blocks[handle]["digest"]), blocks[handle]["chain"]
        blocks[handle]["chain"], buckets[bucket] = buckets[bucket], handle
        handle = following
    return new


@helper
def _put_at(state: Any, live_bytes: Array, block: Any, place: int, size: int) -> None:
    live_bytes[(block["place"] >> OFFSET_BITS) % MOST_FILES] -= block["size"]
    live_bytes[(place >> OFFSET_BITS) % MOST_FILES] += size
    state["stored"] += size - block["size"]
    block["place"], block["size"] = place, size


@helper
def _drop_use(state: Any, blocks: Array, buckets: Array, live_bytes: Array, handle: int) -> None:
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
        _put_at(state, live_bytes, block, block["place"], 0)
        block["chain"], state["unused_handle"] = state["unused_handle"], handle
        state["blocks"] -= 1
        handle = block["key"]


@helper
def _list(blocks: Array, wanted: int, entries: Array, extents: Array, count: int) -> int:
    """Adds a block, after its key, to a table that has `count` entries, unless it has a `number` there."""
    for handle in (np.int64(blocks[wanted]["key"]), np.int64(wanted)):
        block = blocks[handle]
        if handle and not block["number"]:
            entry, extent = entries[count], extents[count]
            entry["digest"][0], entry["digest"][1] = block["digest"][0], block["digest"][1]
            entry["size"], entry["key"] = block["size"], blocks[block["key"]]["number"]
            extent["place"], extent["size"], extent["checksum"] = block["place"], block["size"], block["checksum"]
            block["number"] = count = count + 1
    return count


@helper
def _unlist(blocks: Array, handles: Array) -> None:
    for handle in handles:
        blocks[handle]["number"] = blocks[blocks[handle]["key"]]["number"] = 0


@kernel
def _match(
    states: _State,
    blocks: _Blocks,
    buckets: _Handles,
    given: _Entries,
    damaged: Ints,
    references: _Handles,
    entries: _EntriesOut,
    extents: _ExtentsOut,
    sources: IntsOut,
) -> tuple[int, int]:
    # All three go by the numbers in the given table.
    is_needed = np.zeros(len(given) + 1, np.bool_)
    stored, numbers = np.zeros(len(given) + 1, np.int32), np.zeros(len(given) + 1, np.int32)
    for number in references:
        is_needed[number] = True
    for number in range(len(given), 0, -1):  # A key comes before its blocks.
        if is_needed[number]:
            stored[number] = _find(states[0], blocks, buckets, given[number - 1]["digest"])
            for place in damaged:
                block = blocks[stored[number]]
                if stored[number] and (
                    place == block["place"] or (block["key"] and place == blocks[block["key"]]["place"])
                ):
                    stored[number] = 0
            is_needed[given[number - 1]["key"]] |= stored[number] == 0
    count = new = 0
    for number in range(1, len(given) + 1):
        if stored[number]:
            count = _list(blocks, stored[number], entries, extents, count)
            numbers[number] = blocks[stored[number]]["number"]
        elif is_needed[number]:
            entries[count], sources[new] = given[number - 1], number - 1
            entries[count]["key"] = numbers[given[number - 1]["key"]]
            extents[count]["place"], extents[count]["size"] = NOWHERE, given[number - 1]["size"]
            count, new = count + 1, new + 1
            numbers[number] = count
    _unlist(blocks, stored)
    for i in range(len(references)):
        references[i] = numbers[references[i]]
    return count, new


@kernel
def _acquire(
    states: _State,
    blocks: _Blocks,
    buckets: _Handles,
    live_bytes: IntsOut,
    entries: _Entries,
    extents: _Extents,
    references: _Handles,
) -> None:
    """Places only rise. Recovery can meet a block that was freed and stored again, and the later place then counts."""
    state = states[0]
    handles = np.zeros(len(entries) + 1, np.int32)
    for i in range(len(references)):
        wanted = np.int64(references[i])
        if wanted and not handles[wanted]:
            handle = _find(state, blocks, buckets, entries[wanted - 1]["digest"])
            if not handle or blocks[handle]["place"] < extents[wanted - 1]["place"]:
                handle = 0
                for number in (np.int64(entries[wanted - 1]["key"]), wanted):
                    if not number:
                        continue
                    key, digest, extent = handle, entries[number - 1]["digest"], extents[number - 1]
                    handle = _find(state, blocks, buckets, digest) or _insert(state, blocks, buckets, digest)
                    block = blocks[handle]
                    if not block["size"] or block["place"] < extent["place"]:
                        _put_at(state, live_bytes, block, extent["place"], extent["size"])
                        blocks[key]["uses"] += key != 0
                        _drop_use(state, blocks, buckets, live_bytes, block["key"])
                        block["key"], block["checksum"] = key, extent["checksum"]
            handles[wanted] = handle
        references[i] = handles[wanted]
        blocks[handles[wanted]]["uses"] += wanted != 0
        state["referenced"] += blocks[handles[wanted]]["size"]


@kernel
def _release(states: _State, blocks: _Blocks, buckets: _Handles, live_bytes: IntsOut, references: _Handles) -> None:
    for handle in references:
        states[0]["referenced"] -= blocks[handle]["size"]
        _drop_use(states[0], blocks, buckets, live_bytes, handle)


@kernel
def _move(
    states: _State,
    blocks: _Blocks,
    buckets: _Handles,
    live_bytes: IntsOut,
    entries: _Entries,
    extents: _Extents,
    places: Ints,
) -> None:
    for i in range(len(entries)):
        handle = _find(states[0], blocks, buckets, entries[i]["digest"])
        if handle and blocks[handle]["place"] == extents[i]["place"]:
            _put_at(states[0], live_bytes, blocks[handle], places[i], blocks[handle]["size"])


@kernel
def _count_freed(
    blocks: _Blocks, references: Annotated[Array, reads("i4", 2, "A")], slots: Ints, freed: IntsOut
) -> None:
    for i in range(len(slots)):
        for place in range(references.shape[1]):
            handle = references[slots[i], place]
            while handle:
                block = blocks[handle]
                block["number"] += 1
                if block["number"] < block["uses"]:
                    break
                freed[i] += block["size"] + BYTES_PER_BLOCK
                handle = block["key"]
    for slot in slots:
        _unlist(blocks, references[slot])


@kernel
def _export(blocks: _Blocks, references: _Handles, entries: _EntriesOut, extents: _ExtentsOut) -> int:
    handles, count = references.copy(), 0
    for handle in handles:
        prefetch(blocks, handle * blocks.itemsize)
    for i in range(len(handles)):
        count = _list(blocks, handles[i], entries, extents, count)
        references[i] = blocks[handles[i]]["number"]
    _unlist(blocks, handles)
    return count
