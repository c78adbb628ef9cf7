"""From a chunk that carries its blocks to one that says where they lie."""

from collections.abc import Callable

from replaybank.protocol.arrays import Array
from replaybank.protocol.rows.chunk import Chunk

from ..core.storage.extents import extents_of
from ..core.storage.store import Store
from .files.blocks import BlockFiles

WriteBlocks = Callable[[int, Array, Array, Array], Array]  # As `BlockFiles.write`.


def place_blocks(store: Store, chunk: Chunk, files: BlockFiles, write: WriteBlocks | None = None) -> Chunk:
    """A block that the store has is not written again, unless it is damaged. The store itself is not changed."""
    placed = Chunk(chunk.schema, chunk.rows.copy())
    for group, table in zip(chunk.schema.groups, chunk.blocks, strict=True):
        pool, references = store.pool_of(group.frame_bytes), placed.references(group)
        assert pool is not None
        numbers = references.flatten()
        matched, sources = pool.match(table, numbers, files.series_of(group.frame_bytes).damaged)
        references[:] = numbers.reshape(references.shape)
        if len(sources):
            (write or files.write)(group.frame_bytes, extents_of(matched), table.data, table.starts()[sources])
        placed.blocks += (matched,)
    return placed
