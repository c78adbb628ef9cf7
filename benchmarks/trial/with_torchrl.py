"""TorchRL's prioritized buffer, in the caller's process."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer, TensorDictReplayBuffer

from benchmarks.trial import data, meters

# Builds a buffer from the keyword arguments `storage` and `sampler`, each a function that makes one.
BufferFactory = Callable[..., ReplayBuffer]
# A full buffer, and some of the rows in it.
Filled = tuple[ReplayBuffer, TensorDict]

_PIXEL_CAPACITY = 20_000


def workloads_on(factory: BufferFactory) -> dict[str, Callable[[], float]]:
    return {
        "state_add": lambda: _extend_rate(_full_of_states(factory), 1),
        "state_append": lambda: _extend_rate(_full_of_states(factory), data.APPEND_ROWS),
        "state_learn": lambda: _learn_rate(_full_of_states(factory), data.STATE_BATCH),
        "pixel_add": lambda: _extend_rate(_full_of_pixels(factory), 1),
        "pixel_learn": lambda: _learn_rate(_full_of_pixels(factory), data.PIXEL_BATCH),
    }


def _full_of_states(factory: BufferFactory) -> Filled:
    return _fill(factory, data.CAPACITY, data.state_rows(50_000))


def _full_of_pixels(factory: BufferFactory) -> Filled:
    # TorchRL copies every byte whatever it holds, so a few steps, repeated, cost what distinct ones would.
    steps = data.pixel_steps()[:1_000]
    return _fill(factory, _PIXEL_CAPACITY, {field: np.stack([step[field] for step in steps]) for field in steps[0]})


def _fill(factory: BufferFactory, capacity: int, rows: data.Rows) -> Filled:
    # Copies of this size are too small to gain from torch's thread pool.
    torch.set_num_threads(1)
    buffer = factory(
        storage=partial(LazyTensorStorage, capacity),
        sampler=partial(PrioritizedSampler, capacity, alpha=data.ALPHA, beta=data.BETA),
    )
    tensors = TensorDict(rows, batch_size=[len(rows["reward"])])
    for _ in range(capacity // len(tensors)):
        _extend(buffer, tensors)
    return buffer, tensors


def _extend(buffer: ReplayBuffer, rows: TensorDict) -> None:
    # `extend` adds an index field to its argument. The copy is shallow.
    buffer.extend(rows.copy())


def _extend_rate(filled: Filled, rows_per_call: int) -> float:
    buffer, rows = filled
    # Cloned, because sending a slice to another process would send all the memory behind it.
    return rows_per_call * meters.call_rate(partial(_extend, buffer, rows[:rows_per_call].clone()))


def _learn_rate(filled: Filled, batch_size: int) -> float:
    buffer, _ = filled

    def learn() -> None:
        batch = buffer.sample(batch_size)
        buffer.update_priority(batch["index"], torch.rand(batch_size))

    return meters.call_rate(learn)


WORKLOADS = workloads_on(lambda storage, sampler: TensorDictReplayBuffer(storage=storage(), sampler=sampler()))
