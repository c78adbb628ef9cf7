"""replaybank, through its public client at default settings."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import replaybank as rb
from benchmarks.kernels import compile_kernels
from benchmarks.trial import data, delay, meters, processes, servers, shapes
from benchmarks.trial.data import Step

_NUM_ENVS = 64
_FILL_ROWS = 50_000


def state_add(client: rb.LocalClient) -> float:
    return meters.sustained_rate(partial(_write, _prioritized(client)), data.state_steps(data.REPEATED_STATE_STEPS))


def state_append(client: rb.LocalClient) -> float:
    append = partial(_prioritized(client).append, data.state_rows(data.APPEND_ROWS))
    return data.APPEND_ROWS * meters.call_rate(append)


def vector_add(client: rb.LocalClient) -> float:
    write = partial(_write, _prioritized(client), num_envs=_NUM_ENVS, autoreset="same_step")
    return _NUM_ENVS * meters.sustained_rate(write, [data.state_rows(_NUM_ENVS) for _ in range(16)])


def state_learn(client: rb.LocalClient) -> float:
    return _learn_rate(_full_of_states(client), data.STATE_BATCH)


def state_learn_n_step(client: rb.LocalClient) -> float:
    return _learn_rate(_full_of_states(client, stream="actor"), data.STATE_BATCH, n_step=3, gamma=0.99)


def queue_move(client: rb.LocalClient) -> float:
    queue = client.create("queue", capacity=data.CAPACITY, kind="queue")
    steps = data.state_steps(data.REPEATED_STATE_STEPS)
    with contextlib.closing(queue.batches(data.STATE_BATCH)) as batches:
        return processes.queue_rate(partial(_write_to_queue, client.url), steps, lambda: next(batches).data)


def pixel_add(client: rb.LocalClient) -> float:
    return meters.single_pass_rate(partial(_write, _prioritized(client)), data.pixel_steps())


def pixel_learn(client: rb.LocalClient) -> float:
    buffer = _prioritized(client)
    _write(buffer, data.pixel_steps())
    return _learn_rate(buffer, data.PIXEL_BATCH)


def sequence_learn(client: rb.LocalClient) -> float:
    buffer = _prioritized(client, sequences=rb.Sequences(data.SEQUENCE_LENGTH, episodes="across"))
    _write(buffer, data.frame_steps())
    return _learn_rate(buffer, data.SEQUENCE_BATCH)


def camera_add(client: rb.LocalClient) -> float:
    return meters.single_pass_rate(partial(_write, _prioritized(client)), _camera_steps())


def camera_learn(client: rb.LocalClient) -> float:
    return _learn_rate(_full_of_cameras(client), data.CAMERA_BATCH)


def camera_learn_socket(client: rb.LocalClient) -> float:
    servers.hide_files(client)
    return camera_learn(client)


def camera_learn_cold(client: rb.LocalClient) -> float:
    buffer = _full_of_cameras(client)

    def learn() -> None:  # With no prefetch, which would read while the clock stands.
        buffer.sample(data.CAMERA_BATCH).update_priorities(data.new_priorities(data.CAMERA_BATCH))

    return meters.prepared_call_rate(learn, lambda: servers.drop_from_memory(servers.block_files(client)))


def state_bytes(client: rb.LocalClient) -> float:
    return _bytes_per_step(client, data.state_steps(data.STORED_STATE_STEPS))


def pixel_bytes(client: rb.LocalClient) -> float:
    return _bytes_per_step(client, data.pixel_steps())


def shaped_add(shape: shapes.Shape, client: rb.LocalClient) -> float:
    with _link(shape, client) as linked:
        buffer = linked.create("replay", capacity=shape.stored, kind="prioritized")
        if shape.envs:
            write = partial(_write, buffer, num_envs=shape.envs, autoreset="same_step")
            return shape.envs * meters.sustained_rate(write, [shape.rows(shape.envs)])
        steps = [shapes.nested(step) for step in shape.steps(min(shape.stored // 10, data.REPEATED_STATE_STEPS))]
        return meters.sustained_rate(partial(_write, buffer), steps)


def shaped_learn(shape: shapes.Shape, client: rb.LocalClient) -> float:
    capacity, kind = shape.capacity or shape.stored, "prioritized" if shape.prioritized else "circular"
    buffer, rows = client.create("replay", capacity=capacity, kind=kind), shapes.nested(shape.rows(shape.stored // 10))
    while len(buffer) < capacity:
        for _ in range(10):
            buffer.append(rows)
    with _link(shape, client) as linked, (buffer := linked.buffer("replay")).batches(shape.batch) as batches:

        def learn() -> None:
            batch = next(batches) if shape.prefetch else buffer.sample(shape.batch)
            if shape.prioritized:
                batch.weights(data.BETA)
                batch.update_priorities(data.new_priorities(shape.batch))

        return meters.call_rate(learn)


@contextlib.contextmanager
def _link(shape: shapes.Shape, client: rb.Client) -> Iterator[rb.Client]:
    port = int(client.url.rpartition(":")[2])
    with delay.delayed(port) if shape.delayed else contextlib.nullcontext(port) as port:
        yield rb.connect(f"127.0.0.1:{port}")


def _prioritized(client: rb.LocalClient, **layout: Any) -> rb.Buffer:
    return client.create("replay", capacity=data.CAPACITY, kind="prioritized", **layout)


def _full_of_states(client: rb.LocalClient, stream: str | None = None) -> rb.Buffer:
    buffer = _prioritized(client)
    for _ in range(data.CAPACITY // _FILL_ROWS):
        buffer.append(data.state_rows(_FILL_ROWS), stream=stream)
    return buffer


def _camera_steps() -> list[Step]:
    return [shapes.nested(step) for step in data.camera_steps()]


def _full_of_cameras(client: rb.LocalClient) -> rb.Buffer:
    buffer = _prioritized(client)
    _write(buffer, _camera_steps())
    return buffer


def _write(buffer: rb.Buffer, steps: Iterable[Step], **writer_options: Any) -> None:
    with buffer.writer(**writer_options) as writer:
        for step in steps:
            writer.add(step)
        writer.flush()


def _write_to_queue(url: str, steps: Iterable[Step]) -> None:
    _write(rb.connect(url).buffer("queue"), steps)


def _learn_rate(buffer: rb.Buffer, batch_size: int, **sample_options: Any) -> float:
    with contextlib.closing(buffer.batches(batch_size, **sample_options)) as batches:

        def learn() -> object:
            batch = next(batches)
            # Read, so that any work which a batch leaves until first use is timed too.
            inputs = batch.data, batch.weights(data.BETA), batch.discounts if "gamma" in sample_options else None
            batch.update_priorities(data.new_priorities(batch_size))
            return inputs

        return meters.call_rate(learn)


def _bytes_per_step(client: rb.LocalClient, steps: list[Step]) -> float:
    # The buffer is created inside the measurement, so whatever it allocates up front is counted.
    memory = meters.bytes_per_step(client.pid, lambda steps: _write(_prioritized(client), steps), steps)
    return memory + servers.size_of(servers.block_files(client)) / len(steps)


def _on_fresh_server(workload: Callable[[rb.LocalClient], float]) -> float:
    compile_kernels()
    with servers.logged_server() as client:
        return workload(client)


WORKLOADS = {
    workload.__name__: partial(_on_fresh_server, workload)
    for workload in (
        state_add,
        state_append,
        vector_add,
        state_learn,
        state_learn_n_step,
        queue_move,
        pixel_add,
        pixel_learn,
        sequence_learn,
        camera_add,
        camera_learn,
        camera_learn_socket,
        camera_learn_cold,
        state_bytes,
        pixel_bytes,
    )
}
for group, run in ((shapes.ADDS, shaped_add), (shapes.LEARNS, shaped_learn)):
    WORKLOADS |= {name: partial(_on_fresh_server, partial(run, shape)) for name, shape in group.items()}
