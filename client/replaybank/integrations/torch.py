"""PyTorch tensors from and to our arrays."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..protocol.arrays import Array
from ..protocol.errors import InvalidRequest

if TYPE_CHECKING:
    from ..batch import Batch
    from ..buffer import Buffer


def bits_of(tensor: torch.Tensor) -> Array:
    """A bfloat16 tensor as int16, because NumPy has no such type."""
    return tensor.detach().cpu().view(torch.int16).numpy()


def tensor_of(array: Array, *, bfloat16: bool) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if bfloat16 else tensor


def to_device(array: Array, device: torch.device) -> torch.Tensor:
    """On the CPU the tensor shares the array's memory. A copy to CUDA is queued on the current stream."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        # PyTorch does not reuse the pinned block until the copy is done, so nobody has to hold on to it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class TensorBatch:
    """A `Batch` whose `data`, `discounts`, `valid`, `weights` and `padded` are tensors on one device.

    Text stays text. `ids`, `step_ids` and `probabilities` stay NumPy arrays: they are bookkeeping for the host.
    """

    def __init__(self, batch: "Batch", device: torch.device | str | int) -> None:
        self.device = torch.device(device)
        self._batch = batch
        self._converted: dict[int, Any] = {}
        self.data: dict[Any, Any] = self._convert(batch.data)
        self.discounts: torch.Tensor | None = self._convert(batch.discounts)
        self.valid: torch.Tensor | None = self._convert(batch.valid)
        self.ids, self.step_ids, self.probabilities = batch.ids, batch.step_ids, batch.probabilities

    def _convert(self, node: Any) -> Any:
        converted = node
        if isinstance(node, np.ndarray):
            converted = to_device(node, self.device)
        elif isinstance(node, dict):
            converted = {key: self._convert(value) for key, value in node.items()}
        elif isinstance(node, list | tuple):
            converted = type(node)(map(self._convert, node))
        self._converted[id(node)] = converted  # So that a dotted name finds the same tensor, not a second copy.
        return converted

    def __getitem__(self, name: Any) -> Any:
        return self.data[name] if name in self.data else self._converted[id(self._batch[name])]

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


class ReplayDataset(IterableDataset[dict[str, Any]]):
    """Endless whole batches, for `DataLoader(dataset, batch_size=None)`. Each worker draws its own.

    An item is a dict of tensors: `data`, `ids` and, where they apply, `probabilities`, `discounts`, `valid`, `step_ids`
    and (with `beta`) `weights`. Send priorities with `buffer.update_priorities(item["ids"], priorities)`.
    `options` go to `Buffer.batches`.
    """

    def __init__(self, buffer: "Buffer", batch_size: int, *, beta: float | None = None, **options: Any) -> None:
        self._buffer, self._batch_size, self._beta, self._options = buffer, batch_size, beta, options

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if get_worker_info() and self._buffer.info()["kind"] == "queue":
            raise InvalidRequest("read a queue with num_workers=0: workers take rows that the learner may never see")
        with self._buffer.batches(self._batch_size, **self._options) as batches:
            for batch in batches:
                names = ("ids", "probabilities", "discounts", "valid", "step_ids")
                notes = {name: getattr(batch, name) for name in names}
                notes["weights"] = None if self._beta is None else batch.weights(self._beta)
                tensors = {name: torch.from_numpy(note) for name, note in notes.items() if note is not None}
                yield {"data": batch.to_torch().data, **tensors}
