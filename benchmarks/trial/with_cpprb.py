"""cpprb: the cost of prioritized replay when there is no network to cross."""

from collections.abc import Iterable, Sequence
from functools import partial

from cpprb import PrioritizedReplayBuffer

from benchmarks.trial import data, meters
from benchmarks.trial.data import Step


def state_add() -> float:
    return meters.sustained_rate(partial(_write, _full_of_states()), data.state_steps(data.REPEATED_STATE_STEPS))


def state_append() -> float:
    append = partial(_full_of_states().add, **data.state_rows(data.APPEND_ROWS))
    return data.APPEND_ROWS * meters.call_rate(append)


def state_learn() -> float:
    return _learn_rate(_full_of_states(), data.STATE_BATCH)


def pixel_add() -> float:
    # cpprb copies every byte whatever it holds, so overwriting the same steps spares it only the page faults.
    steps = data.pixel_steps()
    return meters.single_pass_rate(partial(_write, _full_of(steps)), steps)


def pixel_learn() -> float:
    return _learn_rate(_full_of(data.pixel_steps()), data.PIXEL_BATCH)


def camera_add() -> float:
    steps = data.camera_steps()
    return meters.single_pass_rate(partial(_write, _full_of(steps)), steps)


def camera_learn() -> float:
    return _learn_rate(_full_of(data.camera_steps()), data.CAMERA_BATCH)


def _empty(capacity: int, example: Step) -> PrioritizedReplayBuffer:
    layout = {field: {"dtype": value.dtype, "shape": value.shape or (1,)} for field, value in example.items()}
    return PrioritizedReplayBuffer(capacity, layout, alpha=data.ALPHA)


def _full_of_states() -> PrioritizedReplayBuffer:
    buffer = _empty(data.CAPACITY, data.state_steps(1)[0])
    buffer.add(**data.state_rows(data.CAPACITY))
    return buffer


def _full_of(steps: Sequence[Step]) -> PrioritizedReplayBuffer:
    buffer = _empty(len(steps), steps[0])
    _write(buffer, steps)
    return buffer


def _write(buffer: PrioritizedReplayBuffer, steps: Iterable[Step]) -> None:
    for step in steps:
        buffer.add(**step)


def _learn_rate(buffer: PrioritizedReplayBuffer, batch_size: int) -> float:
    def learn() -> None:
        batch = buffer.sample(batch_size, beta=data.BETA)
        buffer.update_priorities(batch["indexes"], data.new_priorities(batch_size))

    return meters.call_rate(learn)


WORKLOADS = {
    workload.__name__: workload
    for workload in (state_add, state_append, state_learn, pixel_add, pixel_learn, camera_add, camera_learn)
}
