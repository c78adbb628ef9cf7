"""Whether a tuple among a buffer's first rows holds rows, as from `zip(*steps)`, or fields, as from a Tuple space."""

from typing import Any

from ..arrays import as_array
from ..errors import InvalidRequest
from .field import length_of
from .tree import Leaves, flatten, holds_no_field


class FieldTuple(tuple[Any, ...]):
    """A tuple whose items are known to be fields. So are a namedtuple's: only a plain tuple can be rows."""


def flatten_rows(tree: Any) -> Leaves:
    """As `flatten`, with the reading of tuples under which all fields have equally many rows. Refused if both fit."""
    tuples: dict[str, tuple[Any, ...]] = {}

    def note_tuple(name: str, branch: Any) -> bool:
        if _may_be_rows(name, branch):
            tuples[name] = branch
        return False

    as_fields = flatten(tree, note_tuple)
    if not tuples:
        return as_fields
    as_rows = flatten(tree, _may_be_rows)
    all_fit_as_rows = _common_length(as_rows) is not None
    count = _common_length(as_fields)
    if count is None:
        return as_rows if all_fit_as_rows else as_fields
    for name, items in tuples.items():
        if (all_fit_as_rows or len(items) == count) and _items_are_alike(items):
            raise InvalidRequest(
                f"field '{name}' is a tuple that could be {len(items)} rows or {len(items)} fields: "
                "pass a list for rows or a namedtuple for fields, or declare the schema"
            )
    return as_fields


def _may_be_rows(name: str, branch: Any) -> bool:
    return type(branch) is tuple and len(branch) > 0 and not holds_no_field(branch)


def _common_length(leaves: Leaves) -> int | None:
    lengths = {length_of(value) for _, value in leaves.values()}
    return lengths.pop() if len(lengths) == 1 else None


def _items_are_alike(items: tuple[Any, ...]) -> bool:
    layouts = [{name: _shape(value) for name, (_, value) in flatten({"item": item}).items()} for item in items]
    return all(layout == layouts[0] for layout in layouts)


def _shape(value: Any) -> tuple[int, ...] | None:
    try:
        return as_array(value, "an item").shape
    except InvalidRequest:
        return None  # Text, or values of unequal length.
