"""Rows on their way to the server, packed one after another."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array
from ..blocks.table import BlockTable
from ..errors import InvalidRequest
from ..schema.schema import PREFIX_BYTES, Group, Schema, decode_schema
from .columns import frames_at, values_at

NO_PRIORITY = float("nan")


@dataclass(slots=True)
class Chunk:
    """The rows of one append. It needs no other message to be understood.

    `rows` is uint8, one `schema.record` each. Frames and values of variable length are there as numbers, which count
    from 1 into the table of their group.
    """

    schema: Schema
    rows: Array
    blocks: tuple[BlockTable, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + sum(table.entries.nbytes + table.data.nbytes for table in self.blocks)

    @property
    def raw_bytes(self) -> int:
        """The size once unpacked."""
        size = len(self) * self.schema.raw_bytes
        for group, table in zip(self.schema.groups, self.blocks, strict=True):
            if not group.frame_bytes:
                size += int(np.diff(table.starts(), prepend=0)[self.references(group)].sum())
        return size

    @property
    def priorities(self) -> Array:
        return self.rows.view(np.float64)[:, 0]

    @property
    def streams(self) -> Array:
        return self.rows.view(np.int64)[:, 1]

    @property
    def blocks_by_kind(self) -> dict[int, BlockTable]:
        """By their groups' `frame_bytes`."""
        return {group.frame_bytes: table for group, table in zip(self.schema.groups, self.blocks, strict=True)}

    def select(self, chosen: Array | slice) -> "Chunk":
        """Some of the rows, with all the blocks."""
        return Chunk(self.schema, self.rows[chosen], self.blocks)

    def column(self, name: str) -> Array:
        return self.rows.view(self.schema.record)[name + "."][:, 0]

    def references(self, group: Group) -> Array:
        return self.rows[:, PREFIX_BYTES:].view(np.int32)[:, group.start : group.stop]

    def to_message(self) -> dict[str, Any]:
        message: dict[str, Any] = {"schema": self.schema.encoded, "rows": self.rows}
        if self.blocks:
            message["blocks"] = [table.to_message() for table in self.blocks]
        return message

    @classmethod
    def from_message(cls, message: dict[str, Any]) -> "Chunk":
        """Checks the form. The blocks' content is left to the server."""
        encoded, rows, blocks = message.get("schema"), message.get("rows"), message.get("blocks", [])
        if type(encoded) is not bytes or type(rows) is not np.ndarray or type(blocks) is not list:
            raise InvalidRequest("a packed chunk needs 'schema' and 'rows'")
        schema = decode_schema(encoded)
        if rows.dtype != np.uint8 or rows.shape[1:] != (PREFIX_BYTES + schema.width,):
            raise InvalidRequest("the packed rows do not match their schema")
        if len(blocks) != len(schema.groups):
            raise InvalidRequest("the packed blocks do not match their schema")
        return cls(schema, rows, tuple(map(BlockTable.from_message, blocks)))

    def unpack(self) -> dict[str, Any]:
        """The values by field name."""
        values: dict[str, Any] = {name: self.column(name) for name in self.schema.columns}
        for group, table in zip(self.schema.groups, self.blocks, strict=True):
            starts = table.starts()
            if group.frame_bytes:
                frames = table.frames(np.arange(len(table.entries)), starts, group.frame_bytes)
            for column in group.columns:
                numbers = values[column.name]
                values[column.name] = (
                    frames_at(frames, numbers, column)
                    if column.stack
                    else values_at(table.data, starts, numbers, column)
                )
        return values
