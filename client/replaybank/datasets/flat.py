"""D4RL-style files: one array for each field, with the episodes end to end."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ..protocol.arrays import Array
from ..protocol.errors import InvalidRequest
from ..protocol.schema.field import Field, infer_field
from ..protocol.schema.schema import Schema
from .source import Part, Source, rows_per_part
from .stored_arrays import StoredArray

_FIELD_OF = {
    "observations": "obs",
    "actions": "action",
    "rewards": "reward",
    "next_observations": "next_obs",
    "terminals": "terminated",
    "timeouts": "truncated",
}
_FLAGS = {"terminated": "terminals", "truncated": "timeouts"}

Rows = dict[str, Array]


def read_flat(arrays: dict[str, StoredArray], extras: bool) -> Source:
    rows = _count_rows(arrays)
    columns, unused = dict[str, StoredArray](), []
    for key, array in arrays.items():
        top, *below = key.split("/")
        name = ".".join([_FIELD_OF.get(top, top), *below])
        if top in _FIELD_OF:
            if array.shape[:1] != (rows,):
                raise InvalidRequest(f"'{key}' has shape {array.shape}, but 'rewards' has {rows} rows")
        elif not extras:
            continue
        elif top == "metadata" or array.shape[:1] != (rows,):
            unused.append(key)
            continue
        elif name in columns or name.split(".")[0] in _FIELD_OF.values():
            raise InvalidRequest(f"'{key}' would take the name of another field: rename it, or leave out the extras")
        columns[name] = array
    observed = [name for name in columns if name.split(".")[0] == "obs"]
    following = {name: array.shape for name, array in columns.items() if name.split(".")[0] == "next_obs"}
    if following and following != {f"next_{name}": columns[name].shape for name in observed}:
        raise InvalidRequest("'observations' and 'next_observations' differ in shape or structure")
    if not following and "truncated" not in columns:
        raise InvalidRequest(
            "it has neither 'timeouts' nor 'next_observations', so nothing shows where a time limit ended an episode: "
            "add 'timeouts', all false if there was no limit"
        )
    parts = partial(_parts, columns, observed)
    first = next(parts(), None)
    if first is None:
        raise InvalidRequest("no row has a next observation")
    fields = {name: infer_field(value, name, batched=True) for name, value in first.values.items()}
    fields["reward"] = Field(fields["reward"].shape, "float32")
    return Source(parts, Schema(fields, {}), rows, unused=unused)


def _count_rows(arrays: dict[str, StoredArray]) -> int:
    nested = {key.split("/")[0] for key in arrays} & {"observations", "actions"}
    if missing := [key for key in ("observations", "actions", "rewards", "terminals") if key not in {*arrays, *nested}]:
        found = ", ".join(list(arrays)[:12]) or "no arrays"
        raise InvalidRequest(f"it is not an export, and a flat dataset needs {', '.join(missing)}; it has {found}")
    if not (shape := arrays["rewards"].shape) or not shape[0]:
        raise InvalidRequest(f"it has no rows: 'rewards' has shape {shape}")
    return shape[0]


def _parts(columns: dict[str, StoredArray], observed: list[str]) -> Iterator[Part]:
    complete = _check_next if f"next_{observed[0]}" in columns else _derive_next
    episode = 1
    for rows, count in _with_lookahead(columns):
        kept, ends = complete(rows, observed)
        episodes = episode + np.cumsum(ends) - ends
        episode += int(ends[:count].sum())
        chosen = slice(count) if kept[:count].all() else np.flatnonzero(kept[:count])
        if len(streams := episodes[chosen]):
            yield Part({name: value[chosen] for name, value in rows.items()}, streams)


def _with_lookahead(columns: dict[str, StoredArray]) -> Iterator[tuple[Rows, int]]:
    """Rows, and how many of them are due. The two after those decide how they end, and come again."""
    step = rows_per_part(sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in columns.values()))
    held: Rows = {}
    left = columns["reward"].shape[0]
    for slices in zip(*(array.slices(step) for array in columns.values()), strict=True):
        rows = {name: _tidied(name, value) for name, value in zip(columns, slices, strict=True)}
        left -= len(rows["reward"])
        rows = {name: np.concatenate([held[name], value]) for name, value in rows.items()} if held else rows
        count = max(len(rows["reward"]) - (2 if left else 0), 0)
        held = {name: value[count:] for name, value in rows.items()}
        yield rows, count


def _tidied(name: str, value: Array) -> Array:
    if name in (*_FLAGS, "reward") and value.shape[1:] == (1,):
        value = value[:, 0]
    if name not in _FLAGS:
        return value
    if value.ndim != 1 or value.dtype.kind not in "biuf" or not ((value == 0) | (value == 1)).all():
        raise InvalidRequest(f"'{_FLAGS[name]}' must hold one 0 or 1 for each row")
    return value.astype(bool)


def _check_next(rows: Rows, observed: list[str]) -> tuple[Array, Array]:
    """Which rows stay, and which end a run. A row leads on only if its next observation is the next row's."""
    jumps = np.zeros(len(rows["reward"]), bool)
    for name in observed:
        stated, found = rows[f"next_{name}"][:-1], rows[name][1:]
        if stated.dtype.kind == found.dtype.kind == "f":
            narrower = min(stated.dtype, found.dtype, key=lambda dtype: dtype.itemsize)
            stated, found = stated.astype(narrower, copy=False), found.astype(narrower, copy=False)
        differs = (stated != found) & ((stated == stated) | (found == found))  # NaN matches NaN.
        jumps[:-1] |= differs.any(axis=tuple(range(1, differs.ndim)))
    truncated = rows.setdefault("truncated", jumps & ~rows["terminated"])
    return np.ones_like(jumps), rows["terminated"] | truncated | jumps


def _derive_next(rows: Rows, observed: list[str]) -> tuple[Array, Array]:
    """As `_check_next`, but takes each next observation from the next row of the same episode.

    A terminal row repeats its own, which its discount of 0 hides. Any other last row would be bootstrapped from a
    made-up value, so it only lends its observation to the row before, and that one becomes the truncated one.
    """
    terminated = rows["terminated"]
    ends = terminated | rows["truncated"]
    ends[-1] = True
    kept = terminated | ~ends
    for name in observed:
        rows[f"next_{name}"] = rows[name][np.arange(len(ends)) + ~ends]
    rows["truncated"] = rows["truncated"] | (~ends & np.append(~kept[1:], False))
    return kept, ends
