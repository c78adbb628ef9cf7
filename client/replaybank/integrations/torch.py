"""Batches for PyTorch."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..batch.tensors import TensorBatch
from ..buffer import Buffer
from ..protocol.errors import InvalidRequest

__all__ = ["ReplayDataset", "TensorBatch"]


class ReplayDataset(IterableDataset[dict[str, Any]]):
    """Endless whole batches, for `DataLoader(dataset, batch_size=None)`. Each worker draws its own.

    An item is a dict of tensors: `data`, `ids` and, where they apply, `probabilities`, `discounts`, `valid`, `step_ids`
    and (with `beta`) `weights`. Send priorities with `buffer.update_priorities(item["ids"], priorities)`.
    `options` go to `Buffer.batches`.
    """

    def __init__(self, buffer: Buffer, batch_size: int, *, beta: float | None = None, **options: Any) -> None:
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
