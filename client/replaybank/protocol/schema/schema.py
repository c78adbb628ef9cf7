"""A buffer's fields, and where each lies in a packed row."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgpack
import numpy as np

from .. import wire
from ..blocks.frames import Stack, checked_stack, stack_of
from ..containers import unwrapped
from ..errors import InvalidRequest
from ..limits import MAX_FIELDS, MAX_ROW_BYTES, format_size
from .field import Field, infer_field
from .tree import Leaves, Path, Structure, checked_path, flatten, name_of
from .tuples import flatten_rows

# An appended row starts with its priority (float64, NaN for none) and its stream (int64, 0 for none).
PREFIX_BYTES = 16
_REFERENCE = np.dtype(np.int32)
_NEVER_WRAPPED = frozenset({str, bytes, list, tuple, np.ndarray})


class Column(NamedTuple):
    """A field's place in a packed row, and the form that it has there."""

    name: str
    field: Field
    offset: int
    size: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    stack: Stack | None

    @property
    def pooled(self) -> bool:
        """Whether the row holds int32 references to blocks in place of the value."""
        return self.stack is not None or self.field.varies


class Group(NamedTuple):
    """Neighbouring columns whose blocks are of one kind: frames of `frame_bytes`, or with 0 values of any length."""

    frame_bytes: int
    columns: tuple[Column, ...]
    start: int  # In a row of int32.
    stop: int


class Schema:
    """Immutable. Two schemas are the same if their `encoded` bytes are.

    `stacks` says how fields are cut into frames. Only a new schema works that out; any other is told.
    """

    def __init__(
        self, fields: Mapping[str, Field], paths: Mapping[str, Any], stacks: Mapping[str, Stack] | None = None
    ) -> None:
        if not 0 < len(fields) <= MAX_FIELDS:
            raise InvalidRequest(f"a row needs 1 to {MAX_FIELDS} fields, not {len(fields)}")
        self.fields = dict(fields)
        self.paths: dict[str, Path] = {name: checked_path(name, paths.get(name)) for name in fields}
        self.structure = Structure(self.paths.values())
        self.raw_bytes = sum(field.nbytes for field in fields.values() if not field.varies)
        if self.raw_bytes > MAX_ROW_BYTES:
            raise InvalidRequest(f"a row of {format_size(self.raw_bytes)} is over the limit of 1 GiB")
        self.stacks = _choose_stacks(self.fields) if stacks is None else dict(stacks)
        self.columns = _lay_out(self.fields, self.stacks)
        self.groups = _group(self.columns)
        self.used_bytes = sum(column.size for column in self.columns.values())
        self.width = -(-self.used_bytes // 8) * 8
        self.encoded: bytes = encode_schema(self.describe(), self.stacks)
        self._pick = self.structure.picker(self.columns)
        self._varying = [place for place, column in enumerate(self.columns.values()) if column.field.varies]

    def __reduce__(self) -> tuple[Any, ...]:
        return decode_schema, (self.encoded,)

    @classmethod
    def declare(cls, tree: Any) -> "Schema":
        """From nested containers of `Field`."""
        if isinstance(tree, Field):
            raise InvalidRequest(f"a schema gives each Field a name, as in {{'obs': {tree}}}")
        leaves = flatten(tree, lambda name, branch: isinstance(branch, Field))
        for name, (_, field) in leaves.items():
            if not isinstance(field, Field):
                raise InvalidRequest(f"schema entry '{name}' must be a Field, such as rb.Field((4,), 'float32')")
        return cls({name: field for name, (_, field) in leaves.items()}, _paths(leaves))

    @classmethod
    def infer(cls, tree: Any, *, batched: bool) -> "Schema":
        """From the first step, or with `batched` the first rows."""
        leaves = flatten_rows(tree) if batched else flatten(tree)
        fields = {name: infer_field(value, name, batched=batched) for name, (_, value) in leaves.items()}
        return cls(fields, _paths(leaves))

    @classmethod
    def parse(cls, description: Any, stacks: Any = None) -> "Schema":
        """The inverse of `describe`, with `stacks` as plain data."""
        if not isinstance(description, dict):
            raise InvalidRequest("a schema maps each field's name to its dtype and shape")
        fields = {}
        for name, entry in description.items():
            if not isinstance(entry, dict) or not {"dtype"} <= entry.keys() <= {"dtype", "shape", "path"}:
                raise InvalidRequest(f"schema entry {name!r} needs 'dtype', and takes only 'shape' and 'path' besides")
            try:
                fields[name] = Field(entry.get("shape", ()), str(entry["dtype"]))
            except InvalidRequest as error:
                raise InvalidRequest(f"schema entry {name!r}: {error}") from None
        paths = {name: entry.get("path") for name, entry in description.items()}
        return cls(fields, paths, None if stacks is None else _checked_stacks(stacks, fields))

    def describe(self) -> dict[str, dict[str, Any]]:
        """Plain data. A field has a `path` only where its dotted name does not tell the structure."""
        return {
            name: field.describe() | ({} if self.paths[name] == tuple(name.split(".")) else {"path": self.paths[name]})
            for name, field in self.fields.items()
        }

    def under(self, name: str) -> list[str]:
        """The field called `name`, or the fields nested in it."""
        return [field for field in self.fields if field == name or field.startswith(name + ".")]

    def with_float_reward(self, reward: str) -> "Schema":
        """A first reward of 0 must not make the field an integer."""
        floats = {name: Field(self.fields[name].describe()["shape"], "float32") for name in self.under(reward)}
        fields = self.fields | {name: floats[name] for name in floats if not self.fields[name].text}
        return Schema(fields, self.paths, {name: stack for name, stack in self.stacks.items() if name not in floats})

    def uncut(self, names: Collection[str]) -> "Schema":
        """With these fields in the rows themselves, however large they are."""
        stacks = {name: stack for name, stack in self.stacks.items() if name not in names}
        return self if stacks == self.stacks else Schema(self.fields, self.paths, stacks)

    def leaves(self, tree: Any) -> Leaves:
        """As `flatten`, but a tuple in the place of a field is its value, and a namedtuple can stand for a dict."""
        return flatten(tree, lambda name, branch: name in self.fields and isinstance(branch, tuple), self._named)

    @functools.cached_property
    def _named(self) -> set[str]:
        """The branches whose items have names. Over plain HTTP, a tuple's items are called "0", "1" and so on."""
        return {
            name_of(path[:depth])
            for path in self.paths.values()
            for depth, step in enumerate(path)
            if isinstance(step, str) and not step.isdigit()
        }

    def values(self, tree: Any) -> Sequence[Any]:
        """The leaves of `tree` in the order of `columns`, refused unless they are exactly this schema's fields."""
        if picked := self._pick(tree):
            if self._varying:  # The other values pass through `as_array`, which unwraps them.
                for place in self._varying:
                    if type(picked[place]) not in _NEVER_WRAPPED:
                        return list(map(unwrapped, picked))
            return picked
        leaves = self.leaves(tree)
        if leaves.keys() != self.fields.keys():
            faults = [f"field '{name}' is missing" for name in self.fields if name not in leaves]
            faults += [f"field '{name}' is not in the schema" for name in leaves if name not in self.fields]
            raise InvalidRequest(f"{', '.join(faults[:8])}; the buffer stores {', '.join(self.fields)}")
        return [leaves[name][1] for name in self.columns]

    @functools.cached_property
    def record(self) -> np.dtype[Any]:
        """An appended row as a NumPy record. A dot after each field's name keeps it apart from the prefix."""
        columns = self.columns.values()
        return np.dtype(
            {
                "names": ["priority", "stream", *(f"{name}." for name in self.columns)],
                "formats": ["<f8", "<i8", *((column.dtype, column.shape) for column in columns)],
                "offsets": [0, 8, *(PREFIX_BYTES + column.offset for column in columns)],
                "itemsize": PREFIX_BYTES + self.width,
            }
        )


def _paths(leaves: Leaves) -> dict[str, Path]:
    return {name: path for name, (path, _) in leaves.items()}


def _choose_stacks(fields: dict[str, Field]) -> dict[str, Stack]:
    stacks = {name: stack_of(field.shape, field.dtype.itemsize) for name, field in fields.items() if not field.varies}
    return {name: stack for name, stack in stacks.items() if stack}


def _checked_stacks(stacks: Any, fields: dict[str, Field]) -> dict[str, Stack]:
    if not isinstance(stacks, dict) or not all(name in fields and not fields[name].varies for name in stacks):
        raise InvalidRequest("a packed schema cuts something into frames that has no fixed size")
    return {name: checked_stack(stacks[name], field.nbytes) for name, field in fields.items() if name in stacks}


def _lay_out(fields: dict[str, Field], stacks: dict[str, Stack]) -> dict[str, Column]:
    """Widest elements first: then every column is aligned without padding, in a row and in a reply."""
    unplaced = []
    for name, field in fields.items():
        stack = stacks.get(name)
        if stack or field.varies:
            shape = (stack.frames,) if stack else ()
            unplaced.append(Column(name, field, 0, 4 * (stack.frames if stack else 1), _REFERENCE, shape, stack))
        else:
            unplaced.append(Column(name, field, 0, field.nbytes, field.dtype, field.shape, None))
    columns, offset = {}, 0
    for column in sorted(unplaced, key=lambda column: (-column.dtype.itemsize, _block_kind(column))):
        columns[column.name] = column._replace(offset=offset)
        offset += column.size
    return columns


def _block_kind(column: Column) -> int:
    return column.stack.frame_bytes if column.stack else 0 if column.field.varies else -1


def _group(columns: dict[str, Column]) -> list[Group]:
    groups = []
    for frame_bytes, members in itertools.groupby(
        (column for column in columns.values() if column.pooled), _block_kind
    ):
        found = tuple(members)
        groups.append(Group(frame_bytes, found, found[0].offset // 4, (found[-1].offset + found[-1].size) // 4))
    return groups


def encode_schema(description: Any, stacks: Any) -> bytes:
    return msgpack.packb([description, stacks])


@functools.lru_cache(maxsize=256)
def decode_schema(encoded: bytes) -> Schema:
    """The inverse of `Schema.encoded`. Cached, so that every message can carry its schema at almost no cost."""
    match wire.unpack(encoded):
        case [description, dict() as stacks]:
            return Schema.parse(description, stacks)
    raise InvalidRequest("a packed schema is its fields, and how they are cut into frames")
