"""From callers' values to packed rows, by the rules of the schema."""

import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from ..arrays import Array, as_array
from ..blocks.frames import LARGE_FRAME_BYTES
from ..blocks.table import BlockTableBuilder
from ..errors import InvalidRequest
from ..limits import MAX_BATCH_ROWS, MAX_REPLY_BYTES
from ..schema.schema import PREFIX_BYTES, Column, Group, Schema
from .chunk import NO_PRIORITY, Chunk

_SLICE_BYTES = 2**22
_SHORT_VECTOR = 128
_ARRAY = np.ndarray  # Looking it up in NumPy for every field costs a twentieth of a step.


class Packer:
    """Packs rows and collects their blocks, for one thread. Keeping it lets frames be coded against earlier ones."""

    def __init__(self, schema: Schema, max_block_bytes: float = math.inf) -> None:
        self.schema = schema
        self._builders = [
            BlockTableBuilder(group.frame_bytes, max_block_bytes, compresses=_may_be_images(group))
            for group in schema.groups
        ]
        self._builder_of = {
            column.name: builder
            for group, builder in zip(schema.groups, self._builders, strict=True)
            for column in group.columns
        }
        self._plan = [
            (column.dtype, None if column.pooled else column.shape, self._packers(column), column)
            for column in schema.columns.values()
        ]
        self._padding = bytes(schema.width - schema.used_bytes)

    @property
    def block_bytes(self) -> int:
        size = 0
        for builder in self._builders:  # A writer asks at every step, and this is quicker than `sum`.
            size += builder.nbytes
        return size

    def pack_step(self, step: Any, prefix: bytes) -> bytes:
        """The same bytes as `pack_rows` gives for one row, at a fraction of the cost of a NumPy call per field."""
        value: Any
        parts = [prefix]
        for value, (dtype, shape, packers, column) in zip(self.schema.values(step), self._plan):  # noqa: B905
            kind = type(value)
            if kind is _ARRAY and value.shape == shape and value.dtype == dtype:
                parts.append(value.tobytes())
                continue
            if kind in packers:
                try:
                    parts.append(packers[kind](value))
                    continue
                except (struct.error, OverflowError):
                    pass  # `conform` explains it.
            parts.append(self._pack_value(value, column, packers))
        parts.append(self._padding)
        return b"".join(parts)

    def pack_rows(self, tree: Any, count: int | None = None, unwanted: Array | None = None) -> Array:
        """A checked copy of rows that share a leading axis, with no priority and no stream.

        The rows in the mask `unwanted` get no blocks.
        """
        schema = self.schema
        values = schema.values(tree)
        if count is None:
            count = count_rows(values[0], next(iter(schema.columns)))
        if count > MAX_BATCH_ROWS or count * (PREFIX_BYTES + schema.width) > MAX_REPLY_BYTES:
            raise InvalidRequest(f"{count:,} rows are over the limit of {MAX_BATCH_ROWS:,} rows or 2 GiB at once")
        arrays = [
            value
            if type(value) is np.ndarray
            and value.dtype == dtype
            and shape is not None
            and value.shape == (count, *shape)
            else self._pack_column(value, column, count, unwanted)
            for value, (dtype, shape, _, column) in zip(values, self._plan, strict=True)
        ]
        rows = np.zeros((count, PREFIX_BYTES + schema.width), np.uint8)
        records = rows.view(schema.record)[:, 0]
        records["priority"] = NO_PRIORITY
        for name, array in zip(schema.columns, arrays, strict=True):
            records[name + "."] = array
        return rows

    def chunk(self, rows: Array) -> Chunk:
        """`rows`, which were packed since `clear`, with their blocks."""
        return Chunk(self.schema, rows, tuple(map(BlockTableBuilder.take, self._builders, self._count_blocks(rows))))

    def clear(self) -> None:
        for builder in self._builders:
            builder.clear()

    def keep_blocks_of(self, rows: Array) -> None:
        """Forgets the blocks that came after those of `rows`."""
        for builder, count in zip(self._builders, self._count_blocks(rows), strict=True):
            builder.keep(count)

    def pack_chunk(self, tree: Any) -> Chunk:
        try:
            return self.chunk(self.pack_rows(tree))
        finally:
            self.clear()

    def _count_blocks(self, rows: Array) -> list[int]:
        chunk = Chunk(self.schema, rows)
        return [int(chunk.references(group).max(initial=0)) for group in self.schema.groups]

    def _packers(self, column: Column) -> dict[type, Callable[[Any], bytes]]:
        if column.stack is None:
            return _quick_packers(column)
        builder, camera = self._builder_of[column.name], column.name.removeprefix("next_")
        return {
            np.ndarray: builder.stack_packer(
                column.field.shape, column.field.dtype, column.stack, column.offset // 4, camera
            )
        }

    def _pack_value(self, value: Any, column: Column, packers: dict[type, Callable[[Any], bytes]]) -> bytes:
        name, field = column.name, column.field
        if field.varies:
            return struct.pack("<i", self._builder_of[name].add_value(field.to_bytes(value, name)))
        value = field.conform(value, (), name)
        return packers[np.ndarray](value) if column.stack else value.tobytes()

    def _pack_column(self, value: Any, column: Column, count: int, unwanted: Array | None) -> Any:
        name, field, stack = column.name, column.field, column.stack
        if count == 0 == count_rows(value, name):
            return 0  # An empty list has no shape to check.
        if field.varies:
            if count_rows(value, name) != count:
                raise InvalidRequest(f"field '{name}' has {len(value)} rows, but others have {count}")
            add, left_out = self._builder_of[name].add_value, [False] * count if unwanted is None else unwanted
            return [0 if out else add(field.to_bytes(item, name)) for item, out in zip(value, left_out, strict=True)]
        array = field.conform(value, (count,), name)
        if stack is None:
            return array
        if unwanted is None or not unwanted.any():
            return self._add_frames(array, column)
        numbers = np.zeros((count, stack.frames), np.int32)
        numbers[~unwanted] = self._add_frames(array[~unwanted], column)
        return numbers

    def _add_frames(self, array: Array, column: Column) -> Array:
        stack, builder = column.stack, self._builder_of[column.name]
        assert stack is not None
        numbers, step = [], max(_SLICE_BYTES // column.field.nbytes, 1)
        for start in range(0, len(array), step):  # In slices, because `split` may have to copy.
            numbers += builder.add_frames(stack.split(array[start : start + step]), column.offset // 4, stack.frames)
        return np.array(numbers, np.int32).reshape(len(array), stack.frames)


def _may_be_images(group: Group) -> bool:
    """A short vector of floats hardly shrinks, and decoding it would cost a learner more than reading it."""
    return group.frame_bytes >= LARGE_FRAME_BYTES or any(column.field.dtype.itemsize == 1 for column in group.columns)


def count_rows(value: Any, name: str) -> int:
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
        return len(value)
    if isinstance(value, str | bytes) or not as_array(value, f"field '{name}'").shape:
        raise InvalidRequest(f"field '{name}' has no leading axis of rows; a plain writer takes single steps")
    return len(value)


def _quick_packers(column: Column) -> dict[type, Callable[[Any], bytes]]:
    """By a value's type, a way through `struct` that gives what `cast` would, or else raises `struct.error`."""
    dtype, shape = column.dtype, column.shape
    if column.pooled or (shape and (dtype.kind != "f" or len(shape) > 1 or shape[0] > _SHORT_VECTOR)):
        return {}
    code = {"int64": "q", "uint64": "Q"}.get(dtype.name, dtype.char)
    pack = struct.Struct(f"<{shape[0] if shape else 1}{code}").pack

    def small_integer(value: int) -> bytes:
        if abs(value) > 2048:  # Up to here even float16 is exact.
            raise struct.error
        return pack(value)

    def floats(values: list[Any]) -> bytes:
        if set(map(type, values)) != {float}:
            raise struct.error
        return pack(*values)

    def float_array(array: Array) -> bytes:
        if array.dtype.char not in "efd" or array.shape != shape:
            raise struct.error
        return pack(*array.tolist())

    if shape:
        return {list: floats, np.ndarray: float_array} if shape[0] else {}
    if dtype.kind == "f":
        return dict.fromkeys([bool, float, np.float16, np.float32, np.float64], pack) | {int: small_integer}
    return dict.fromkeys([bool, np.bool_] if dtype.kind == "b" else [bool, int, np.int32, np.int64, dtype.type], pack)
