"""Blocks that are in files already.

The core never sees a block's bytes. A *placed* table, as in every chunk that a store is given or gives out, has an
EXTENT for each entry as its `data`.
"""

from typing import NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.table import BlockTable

# `checksum` is of the bytes as they are stored.
EXTENT = np.dtype([("place", "<i8"), ("size", "<i4"), ("checksum", "<u4")])
# Live bytes are counted by a file's number modulo this, so no two files of one pool may agree in that.
MOST_FILES = 2**16


class Unread(NamedTuple):
    """The blocks of one group in a reply. `numbers` is that group's part of the columns, and counts into `table`."""

    frame_bytes: int
    table: BlockTable
    numbers: Array


def placed_table(entries: Array, extents: Array) -> BlockTable:
    return BlockTable(entries, extents.view(np.uint8))


def extents_of(table: BlockTable) -> Array:
    return table.data.view(EXTENT)
