"""Reverb, at the best settings found for each workload."""

from functools import partial

import reverb

from benchmarks.trial import data, meters, processes, shapes
from benchmarks.trial.data import Step
from benchmarks.trial.reverb_tables import ADDRESS, TABLE, Layout, Table, read_items

_SCALARS = ("action", "reward", "terminated")


def _state_layout(now: int | slice, following: int | slice) -> Layout:
    return {**{field: (field, now) for field in ("obs", *_SCALARS)}, "next_obs": ("obs", following)}


_STATES = Table(_state_layout(-2, -1))
# One run of frames holds both stacks.
_PIXELS = Table({"frames": ("frame", slice(-data.STACK - 1, None)), **{field: (field, -2) for field in _SCALARS}})
_SEQUENCES = Table({field: (field, slice(-data.SEQUENCE_LENGTH, None)) for field in ("frame", *_SCALARS)})
_CAMERAS = Table(
    {
        **{f"obs.{name}": (f"obs.{name}", -2) for name in data.CAMERAS},
        **{f"next_obs.{name}": (f"obs.{name}", -1) for name in data.CAMERAS},
        **{field: (field, -2) for field in _SCALARS},
    }
)
# Reverb's costs are mostly per item, so a queue is fastest when an item is a whole batch.
_QUEUE = Table(
    _state_layout(slice(-data.STATE_BATCH - 1, -1), slice(-data.STATE_BATCH, None)),
    stride=data.STATE_BATCH,
    is_queue=True,
)

# A sample carries every chunk that it touches, which favours short chunks; compression favours long ones.
_FASTEST_PIXEL_CHUNK = 5
_SMALLEST_PIXEL_CHUNK = 40
_READER_WORKERS = (1, 2, 4)


def state_add() -> float:
    steps = _state_steps(data.REPEATED_STATE_STEPS)
    with _STATES.served(steps[0]):
        return meters.sustained_rate(_STATES.write, steps)


def state_learn() -> float:
    steps = _state_steps(data.STORED_STATE_STEPS)
    with _STATES.served(steps[0]):
        _STATES.write(steps)
        return _best_learn_rate(data.STATE_BATCH)


def queue_move() -> float:
    steps = _state_steps(data.REPEATED_STATE_STEPS)
    with _QUEUE.served(steps[0]):
        # More than one worker would break the queue's order.
        batches = read_items(in_flight=2, workers=1).as_numpy_iterator()
        return processes.queue_rate(_QUEUE.write, steps, partial(next, batches))


def pixel_add() -> float:
    steps = data.frame_steps()
    with _PIXELS.served(steps[0]):
        return meters.single_pass_rate(_PIXELS.write, steps)


def pixel_learn() -> float:
    steps = data.frame_steps()
    with _PIXELS.served(steps[0]):
        _PIXELS.write_in_chunks(steps, _FASTEST_PIXEL_CHUNK)
        return _best_learn_rate(data.PIXEL_BATCH)


def sequence_learn() -> float:
    steps = data.frame_steps()
    with _SEQUENCES.served(steps[0]):
        _SEQUENCES.write(steps)
        return _best_learn_rate(data.SEQUENCE_BATCH)


def camera_add() -> float:
    steps = _camera_steps()
    with _CAMERAS.served(steps[0]):
        return meters.single_pass_rate(_CAMERAS.write, steps)


def camera_learn() -> float:
    steps = _camera_steps()
    with _CAMERAS.served(steps[0]):
        _CAMERAS.write_in_chunks(steps, 1)
        return _best_learn_rate(data.CAMERA_BATCH)


def state_bytes() -> float:
    steps = _state_steps(data.STORED_STATE_STEPS)
    with _STATES.served(steps[0]) as pid:
        return meters.bytes_per_step(pid, _STATES.write, steps)


def pixel_bytes() -> float:
    steps = data.frame_steps()
    with _PIXELS.served(steps[0]) as pid:
        return meters.bytes_per_step(pid, partial(_PIXELS.write_in_chunks, chunk_length=_SMALLEST_PIXEL_CHUNK), steps)


def shaped_add(shape: shapes.Shape) -> float:
    steps = shape.steps(min(shape.stored // 10, data.REPEATED_STATE_STEPS))
    with (table := _shaped_table(shape)).served(steps[0]):
        return meters.sustained_rate(table.write, steps)


def shaped_learn(shape: shapes.Shape) -> float:
    steps = shape.steps(shape.stored)
    with (table := _shaped_table(shape)).served(steps[0]):
        # Each row alone in its chunk, or every sample would carry its neighbours.
        table.write_in_chunks(steps, 1)
        return _best_learn_rate(shape.batch, prioritized=shape.prioritized)


def _shaped_table(shape: shapes.Shape) -> Table:
    layout = {name: (name, -1) for name in shape.sizes}
    return Table(layout, capacity=shape.stored, prioritized=shape.prioritized, delayed=shape.delayed)


def _state_steps(count: int) -> list[Step]:
    """Without `next_obs`: an item points at the following step's `obs` instead."""
    return [{field: step[field] for field in ("obs", *_SCALARS)} for step in data.state_steps(count)]


def _camera_steps() -> list[Step]:
    """Each view once."""
    return [
        {name: value for name, value in step.items() if not name.startswith("next_")} for step in data.camera_steps()
    ]


def _best_learn_rate(batch_size: int, *, prioritized: bool = True) -> float:
    return max(_learn_rate(batch_size, workers, prioritized) for workers in _READER_WORKERS)


def _learn_rate(batch_size: int, workers: int, prioritized: bool) -> float:
    client = reverb.Client(ADDRESS)
    batches = (
        read_items(in_flight=max(2 * batch_size, 8), workers=workers).batch(batch_size).prefetch(2).as_numpy_iterator()
    )

    def learn() -> None:
        keys, priorities = next(batches).info.key, data.new_priorities(batch_size)
        client.mutate_priorities(TABLE, updates=dict(zip(keys.tolist(), priorities.tolist(), strict=True)))

    return meters.call_rate(learn if prioritized else partial(next, batches))


WORKLOADS = {
    workload.__name__: workload
    for workload in (
        state_add,
        state_learn,
        queue_move,
        pixel_add,
        pixel_learn,
        sequence_learn,
        camera_add,
        camera_learn,
        state_bytes,
        pixel_bytes,
    )
}
# Reverb has no batched append.
WORKLOADS["state_append"] = state_add
for group, run in ((shapes.ADDS, shaped_add), (shapes.LEARNS, shaped_learn)):
    WORKLOADS |= {name: partial(run, shape) for name, shape in group.items()}
