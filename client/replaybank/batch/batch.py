"""A batch of rows, with their weights and priorities."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, KeysView
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..protocol.arrays import Array, as_array, cast
from ..protocol.errors import InvalidRequest
from ..protocol.rows.replies import Decoded
from .merging import AXES, count_agents, merge

if TYPE_CHECKING:
    from .tensors import TensorBatch

SendPriorities = Callable[[Array, Any], Any]


class Batch:
    """Rows as writable, contiguous NumPy arrays that the caller owns.

    `data` has the structure that was appended. `probabilities` is each row's chance of being drawn, and None for
    rows that were read by id or position. `discounts` comes with `gamma`. Windows have `valid` and `step_ids`, of
    shape `[batch, length]`; padding is False and -1 there.
    """

    def __init__(self, rows: Decoded, update: SendPriorities, origin: SendPriorities | None = None) -> None:
        self._layout, self._fields, per_row, reply = rows
        self.data: dict[Any, Any] = self._layout.schema.structure.fill(self._fields) if self._layout else {}
        self.ids: Array = per_row["ids"]
        self.probabilities: Array | None = per_row.get("probabilities")
        self.discounts: Array | None = per_row.get("discounts")
        self.step_ids: Array | None = per_row.get("step_ids")
        self.valid: Array | None = None if self.step_ids is None else self.step_ids >= 0
        self._agents_valid: Array | None = per_row.get("agents_valid")
        self._least_probability: float = reply.get("least_probability", 0.0)
        self._reward: str | None = reply.get("reward")  # `discounts` is shaped like it.
        self._update = update
        self._origin = origin

    def __getstate__(self) -> dict[str, Any]:
        """Batches get saved and shared, and `_update` leads to the token."""
        if self._origin is None:
            return self.__dict__
        return self.__dict__ | {"_update": self._origin}

    def __getitem__(self, name: Any) -> Any:
        """A top-level entry of `data`, or a nested field by its dotted name."""
        if name in self.data:
            return self.data[name]
        if name not in self._fields:
            raise KeyError(f"{name!r} is not among the fields {', '.join(self._fields)}")
        return self._fields[name]

    def keys(self) -> KeysView[Any]:
        return self.data.keys()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.data)

    def __contains__(self, name: Any) -> bool:
        return name in self.data or name in self._fields

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def nbytes(self) -> int:
        """The size of the fields whose shape is fixed."""
        return sum([getattr(value, "nbytes", 0) for value in self._fields.values()])

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} rows: {', '.join(self._fields)}>"

    def weights(self, beta: float, normalize: Literal["batch", "buffer"] = "batch") -> Array:
        """Importance weights `(N * P) ** -beta` over the largest in the batch or the buffer, as float32."""
        if self.probabilities is None:
            raise InvalidRequest("these rows were not drawn at random, so they have no weights")
        if not hasattr(beta, "__float__") or not 0 <= (beta := float(beta)) < math.inf:
            raise InvalidRequest(f"beta must be at least 0, not {beta}")
        if normalize not in ("batch", "buffer"):
            raise InvalidRequest(f"normalize must be 'batch' or 'buffer', not {normalize!r}")
        least = self.probabilities.min() if normalize == "batch" else self._least_probability
        return ((least / self.probabilities) ** beta).astype(np.float32)

    def update_priorities(self, priorities: Any) -> Any:
        """Sets one priority for each row. For a batch from `batches` it travels with the next request."""
        return self._update(self.ids, priorities)

    def to_torch(self, device: Any = "cpu") -> "TensorBatch":
        """This batch as tensors. On the CPU they share its memory; copies to CUDA are pinned and do not block."""
        from .tensors import TensorBatch

        return TensorBatch(self, device)

    def padded(self, name: str, *, fill: Any = 0, length: int | None = None) -> tuple[Array, Array]:
        """A field of variable length as one array, filled up to `length` or the longest value, and the lengths."""
        field = self._layout.schema.fields.get(name) if self._layout else None
        if field is None or not field.varies or field.text:
            raise InvalidRequest(f"'{name}' is not an array field of variable length")
        rows = self._fields[name]
        timed = bool(rows) and isinstance(rows[0], list)
        values = [step for window in rows for step in window] if timed else rows
        lengths = np.array([len(value) for value in values], np.int64)
        longest = int(lengths.max(initial=0))
        if length is not None and length < longest:
            raise InvalidRequest(f"field '{name}' has a value of length {longest}, which does not fit {length}")
        filler = cast(as_array(fill, "fill"), field.dtype, f"field '{name}'")
        array = np.full((len(values), longest if length is None else length, *field.shape), filler)
        for row, value in zip(array, values, strict=True):
            row[: len(value)] = value
        leading = (len(rows), len(rows[0])) if timed else (len(rows),)
        return array.reshape(leading + array.shape[1:]), lengths.reshape(leading)

    def merge_axes(self, *axes: Literal["batch", "time", "agent"], shared: Iterable[str] = ()) -> "Batch":
        """A copy whose first axis is the named ones, merged in that order, with ids, weights and the rest to match.

        Whatever lacks one of the axes is repeated along it. Scalars, and the fields named in `shared`, are taken to
        have no agent axis.
        """
        layout = self._layout
        if layout is None:
            raise InvalidRequest("this batch is merged already, or has no fields")
        if "batch" not in axes or len(set(axes)) != len(axes) or not set(axes) <= set(AXES):
            raise InvalidRequest(f"name 'batch' and any of 'time' and 'agent', each once, not {axes}")
        if "time" in axes and not layout.length:
            raise InvalidRequest("only a sequence buffer's batches have a time axis")
        schema, common = layout.schema, set()
        for name in [shared] if isinstance(shared, str) else shared:
            if not schema.under(name):
                raise InvalidRequest(f"shared names '{name}', which is not among {', '.join(schema.fields)}")
            common.update(schema.under(name))
        common.update(name for name, field in schema.fields.items() if field.varies or not field.shape)
        per_agent = {name: field.shape for name, field in schema.fields.items() if name not in common}
        sizes = {"batch": len(self), "time": layout.length, "agent": count_agents(per_agent) if "agent" in axes else 0}

        def merged(array: Any, timed: bool = False, name: str | None = None) -> Any:
            has = [axis for axis, is_there in zip(AXES, (True, timed, name in per_agent), strict=True) if is_there]
            return None if array is None else merge(array, has, {axis: sizes[axis] for axis in axes})

        batch = copy.copy(self)
        batch._layout, batch._update, batch._origin = None, _refuse_merged_update, None
        batch._fields = {
            name: merged(value, bool(layout.length) and name not in layout.first_only, name)
            for name, value in self._fields.items()
        }
        batch.data = schema.structure.fill(batch._fields)
        batch.ids, batch.probabilities = merged(self.ids), merged(self.probabilities)
        batch.step_ids, batch.valid = merged(self.step_ids, True), merged(self.valid, True)
        if self._agents_valid is not None and self._agents_valid.shape[-1] == sizes["agent"]:
            batch.valid = merge(self._agents_valid, list(AXES), {axis: sizes[axis] for axis in axes})
        batch.discounts = merged(self.discounts, name=self._reward)
        return batch


def _refuse_merged_update(ids: Array, priorities: Any) -> None:
    raise InvalidRequest("a row has one priority: reduce over the merged axes and update the original batch")
