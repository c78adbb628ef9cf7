"""How the values of a Gymnasium space are stored.

A stored value is a tree of dicts and tuples. In stored rows each leaf has a leading axis: it is an array, or a list
where the length varies.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ...protocol.arrays import Array, as_array, cast
from ...protocol.errors import InvalidRequest
from ...protocol.schema.field import Field
from ...protocol.schema.tuples import FieldTuple

Space = gym.Space[Any]


class Form:
    """The fields of one space, and copies of its values that fit them. Environments reuse their arrays."""

    fields: Any

    def copy(self, value: Any) -> Any:
        raise NotImplementedError

    def copy_batch(self, values: Any) -> Any:
        """Rows from values that are batched as a vector environment batches them."""
        return self.copy_each(values)

    def copy_each(self, values: Any) -> Any:
        """Rows from a sequence of single values."""
        return map_leaves(_stacked, self.fields, *map(self.copy, values))


def form_of(space: Space) -> Form:
    if isinstance(space, spaces.Dict):
        return _Branches({key: form_of(part) for key, part in space.items()})
    if isinstance(space, spaces.Tuple):
        return _Branches(tuple(map(form_of, space)))
    if isinstance(space, spaces.Sequence):
        return _Sequence(form_of(space.feature_space), stacked=space.stack)
    if isinstance(space, spaces.Graph):
        return _Graph(space)
    if isinstance(space, spaces.OneOf):
        return _OneOf(space)
    if space.dtype is not None and space.dtype.kind == "U":  # Text, and MiniGrid's missions.
        return _Text()
    if space.dtype is not None and space.shape is not None:
        return _Numbers(space)
    raise InvalidRequest(
        f"a {type(space).__name__} space does not say what it holds: give it a shape and a dtype, or add its steps "
        "with buffer.writer()"
    )


class _Numbers(Form):
    def __init__(self, space: Space) -> None:
        self.fields = Field(space.shape, space.dtype)
        self._name = f"a {type(space).__name__} space"

    def copy(self, value: Any) -> Array:
        """The copy has the space's dtype, whatever the policy's was."""
        return np.array(cast(as_array(value, "a value"), self.fields.dtype, self._name))

    def copy_batch(self, values: Any) -> Array:
        return self.copy(values)


class _Text(Form):
    fields = Field(dtype=str)

    def copy(self, value: Any) -> Any:
        return value


class _Branches(Form):
    def __init__(self, parts: dict[str, Form] | tuple[Form, ...]) -> None:
        self._parts = parts
        self.fields = map_leaves(lambda part: part.fields, parts)

    def copy(self, value: Any) -> Any:
        return map_leaves(lambda part, item: part.copy(item), self._parts, value)

    def copy_batch(self, values: Any) -> Any:
        return map_leaves(lambda part, items: part.copy_batch(items), self._parts, values)


class _Sequence(Form):
    """Each of the item's fields gains an axis that varies. A field has only one, so items that vary become JSON."""

    def __init__(self, item: Form, *, stacked: bool) -> None:
        self._item, self._stacked = item, stacked
        self._as_json = any(field.varies for field in leaves(item.fields))
        if self._as_json:
            self.fields = Field(dtype=str)
        else:
            self.fields = map_leaves(lambda field: Field((None, *field.shape), field.dtype), item.fields)

    def copy(self, value: Any) -> Any:
        if value is None:  # The edges of a graph that has none.
            items = self._item.copy_each(())
        elif self._stacked:
            items = self._item.copy_batch(value)
        else:
            items = self._item.copy_each(value)
        return json.dumps(items, default=lambda array: array.tolist()) if self._as_json else items


class _Graph(Form):
    def __init__(self, space: spaces.Graph) -> None:
        parts = {"nodes": space.node_space}
        if space.edge_space is not None:
            parts["edges"] = space.edge_space
        self._parts = {name: _Sequence(form_of(part), stacked=True) for name, part in parts.items()}
        if space.edge_space is not None:
            self._parts["edge_links"] = _Sequence(_Numbers(Space((2,), np.int64)), stacked=True)
        self.fields = {name: part.fields for name, part in self._parts.items()}

    def copy(self, value: Any) -> Any:
        return {name: part.copy(getattr(value, name)) for name, part in self._parts.items()}


class _OneOf(Form):
    """The index, and a place for every option. Those that were not chosen are blank."""

    def __init__(self, space: "spaces.OneOf[Any]") -> None:
        self._options = tuple(map(form_of, space.spaces))
        self.fields = {"index": Field((), "int64"), "options": tuple(option.fields for option in self._options)}

    def copy(self, value: Any) -> Any:
        index, chosen = value
        options = list(map_leaves(_blank, self.fields["options"]))
        options[index] = self._options[index].copy(chosen)
        return {"index": np.int64(index), "options": tuple(options)}


def _stacked(field: Field, *values: Any) -> Any:
    if field.varies:
        return list(values)
    return np.stack(values) if values else np.zeros((0, *field.shape), field.dtype)


def _blank(field: Field) -> Any:
    if field.text:
        return ""
    return np.zeros((0, *field.shape) if field.varies else field.shape, field.dtype)


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of `function(leaf, ...)`, whose further arguments are what `others` hold in the leaf's place."""
    if type(tree) is dict:
        return {key: map_leaves(function, part, *[other[key] for other in others]) for key, part in tree.items()}
    if type(tree) in (tuple, FieldTuple):
        parts = [map_leaves(function, part, *[other[key] for other in others]) for key, part in enumerate(tree)]
        return FieldTuple(parts)
    return function(tree, *others)


def leaves(tree: Any) -> Iterator[Any]:
    if type(tree) in (dict, tuple, FieldTuple):
        for part in tree.values() if type(tree) is dict else tree:
            yield from leaves(part)
    else:
        yield tree


def rows_at(rows: Any, envs: Sequence[int]) -> Any:
    def chosen(leaf: Any) -> Any:
        return [leaf[env] for env in envs] if isinstance(leaf, list) else leaf[envs]

    return map_leaves(chosen, rows)


def with_rows_at(rows: Any, envs: Sequence[int], new_rows: Any) -> Any:
    """A copy of `rows` that has `new_rows` in the places `envs`."""

    def replaced(leaf: Any, new: Any) -> Any:
        leaf = leaf.copy()
        if isinstance(leaf, list):
            for env, value in zip(envs, new, strict=True):
                leaf[env] = value
        else:
            leaf[envs] = new
        return leaf

    return map_leaves(replaced, rows, new_rows)
