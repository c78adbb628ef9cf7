"""New values for some fields of stored rows."""

import functools
from typing import Any

from ..arrays import Array
from ..containers import unwrapped
from ..errors import InvalidRequest
from ..schema.field import length_of
from ..schema.schema import Schema
from .chunk import Chunk
from .packer import Packer

PADDING = -1  # In a batch's `step_ids`.


def pack_write_back(schema: Schema | None, ids: Array, rows: Any) -> tuple[Array, Chunk]:
    """Flat ids without the padding, and their rows. The values' leading axes are those of `ids`."""
    if schema is None:
        raise InvalidRequest("the buffer has no rows yet, so it has no fields to update")
    leaves = schema.leaves(rows)
    if not leaves:
        raise InvalidRequest(f"the update has no field: give new values for any of {', '.join(schema.fields)}")
    part, values = part_of(schema, tuple(leaves)), {}
    for name, (_, value) in leaves.items():
        field = part.fields[name]
        if field.varies:
            value = [value]
            for size in ids.shape:
                if any(length_of(branch) != size for branch in value):
                    raise InvalidRequest(f"field '{name}' must be lists of the shape of the ids, {ids.shape}")
                value = [item for branch in value for item in unwrapped(branch)]
        else:
            value = field.conform(value, ids.shape, name).reshape(ids.size, *field.shape)
        values[name] = value
    packer, ids = Packer(part), ids.reshape(-1)
    chunk = packer.chunk(packer.pack_rows(values, len(ids)))
    real = ids != PADDING
    return (ids, chunk) if real.all() else (ids[real], chunk.select(real))


@functools.lru_cache(maxsize=64)
def part_of(schema: Schema, names: tuple[str, ...]) -> Schema:
    for name in names:
        if name not in schema.fields:
            raise InvalidRequest(f"field '{name}' is not in the schema; the buffer stores {', '.join(schema.fields)}")
    stacks = {name: schema.stacks[name] for name in names if name in schema.stacks}
    return Schema({name: schema.fields[name] for name in names}, schema.paths, stacks)
