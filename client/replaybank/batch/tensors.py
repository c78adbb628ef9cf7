"""A batch as PyTorch tensors. Only `to_torch` imports this."""

from typing import Any, Literal

import numpy as np
import torch

from ..protocol.arrays import Array


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    """On the CPU the tensor shares the array's memory. A copy to CUDA is queued on the current stream."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        # PyTorch does not reuse the pinned block until the copy is done, so nobody has to hold on to it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class _RowTensors(list[Any]):
    """The CPU tensors of a field whose length varies. They pickle as arrays.

    Between processes PyTorch sends each tensor through a file descriptor, and a batch has too many rows for that.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _row_tensors, ([row.numpy() if _is_plain_tensor(row) else row for row in self],)

    def __copy__(self) -> "_RowTensors":
        return _RowTensors(self)


def _row_tensors(rows: list[Any]) -> _RowTensors:
    return _RowTensors(torch.from_numpy(row) if isinstance(row, np.ndarray) else row for row in rows)


def _is_plain_tensor(row: Any) -> bool:
    """Whether NumPy can hold it. A caller's transform may have put anything in the list."""
    return isinstance(row, torch.Tensor) and row.is_cpu and not row.requires_grad and row.dtype != torch.bfloat16


class TensorBatch:
    """A `Batch` whose `data`, `discounts`, `valid`, `weights` and `padded` are tensors on one device.

    Text stays text. `ids`, `step_ids` and `probabilities` stay NumPy arrays: they are bookkeeping for the host.
    """

    def __init__(self, batch: Any, device: torch.device | str | int) -> None:
        self.device = torch.device(device)
        self._batch = batch
        self._fields: dict[str, Any] = {}  # So that a dotted name finds the same tensor, not a second copy.
        self.data: dict[Any, Any] = {key: self._convert_tree(node, str(key)) for key, node in batch.data.items()}
        self.discounts: torch.Tensor | None = self._convert(batch.discounts)
        self.valid: torch.Tensor | None = self._convert(batch.valid)
        self.ids, self.step_ids, self.probabilities = batch.ids, batch.step_ids, batch.probabilities

    def _convert_tree(self, node: Any, name: str) -> Any:
        if isinstance(node, dict):
            return {key: self._convert_tree(part, f"{name}.{key}") for key, part in node.items()}
        if isinstance(node, tuple):
            return tuple(self._convert_tree(part, f"{name}.{index}") for index, part in enumerate(node))
        self._fields[name] = self._convert(node)
        return self._fields[name]

    def _convert(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return to_device(value, self.device)
        if isinstance(value, list):
            rows = [self._convert(row) for row in value]
            return _RowTensors(rows) if rows and _is_plain_tensor(rows[0]) else rows
        return value

    def __getitem__(self, name: Any) -> Any:
        if name in self.data:
            return self.data[name]
        if name in self._fields:
            return self._fields[name]
        return self._convert(self._batch[name])  # The batch names the fields that there are.

    def __contains__(self, name: Any) -> bool:
        return name in self.data or name in self._batch

    def __len__(self) -> int:
        return len(self._batch)

    def __repr__(self) -> str:
        return f"<{self._batch!r} on {self.device}>"

    def weights(self, beta: float, normalize: Literal["batch", "buffer"] = "batch") -> torch.Tensor:
        return to_device(self._batch.weights(beta, normalize), self.device)

    def padded(self, name: str, *, fill: Any = 0, length: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        values, lengths = self._batch.padded(name, fill=fill, length=length)
        return to_device(values, self.device), to_device(lengths, self.device)

    def update_priorities(self, priorities: Any) -> Any:
        return self._batch.update_priorities(priorities)
