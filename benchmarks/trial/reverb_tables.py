"""One Reverb table on its own server: what an item is, and how items are written and read."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import reverb
import tensorflow as tf
from reverb import structured_writer

from benchmarks.trial import data, delay, processes
from benchmarks.trial.data import Step

# A trial has its network namespace to itself, so any port is free.
_PORT = 8000
ADDRESS = f"127.0.0.1:{_PORT}"
TABLE = "replay"

# A writer's pending items are unbounded unless it flushes. Leaving some in flight keeps it from stalling.
_STEPS_PER_FLUSH = 512
_ITEMS_IN_FLIGHT = 1024

# For each field of an item: the step's field that it comes from, and which steps, counted back from the newest.
Layout = Mapping[str, tuple[str, int | slice]]


@dataclass(frozen=True)
class Table:
    layout: Layout
    stride: int = 1  # steps from one item to the next
    is_queue: bool = False
    capacity: int = data.CAPACITY
    prioritized: bool = True
    delayed: bool = False

    @contextlib.contextmanager
    def served(self, example: Step) -> Iterator[int]:
        """Gives the server's process id, once it answers."""
        link = delay.delayed(_PORT + 1, _PORT) if self.delayed else contextlib.nullcontext()
        with processes.background(self._serve, example) as pid, link:
            reverb.Client(ADDRESS).server_info()
            yield pid

    def write(self, steps: Iterable[Step]) -> None:
        """Reverb's fastest writer: it builds the items in C++ and chooses its own chunk length."""
        fields = dict.fromkeys(source for source, _ in self.layout.values())
        pattern = self._item(structured_writer.create_reference_step(fields))
        conditions = [structured_writer.Condition.step_index() % self.stride == 0] if self.stride > 1 else []
        config = structured_writer.create_config(pattern, TABLE, conditions)
        writer = reverb.Client(ADDRESS).structured_writer([config])
        for count, step in enumerate(steps, start=1):
            writer.append(step)
            if count % _STEPS_PER_FLUSH == 0:
                writer.flush(_ITEMS_IN_FLIGHT)
        writer.flush()

    def write_in_chunks(self, steps: Iterable[Step], chunk_length: int) -> None:
        """A slower writer, and the only one that takes a chunk length."""
        span = self._span()
        kept = chunk_length + span
        with reverb.Client(ADDRESS).trajectory_writer(num_keep_alive_refs=kept) as writer:
            for source, _ in self.layout.values():
                writer.configure((source,), num_keep_alive_refs=kept, max_chunk_length=chunk_length)
            for count, step in enumerate(steps, start=1):
                writer.append(step)
                if count >= span and (count - span) % self.stride == 0:
                    writer.create_item(TABLE, priority=1.0, trajectory=self._item(writer.history))
                if count % _STEPS_PER_FLUSH == 0:
                    writer.flush(_ITEMS_IN_FLIGHT)

    def _item(self, history: Mapping[str, Any]) -> dict[str, Any]:
        return {field: history[source][which] for field, (source, which) in self.layout.items()}

    def _span(self) -> int:
        """How many steps back an item reaches."""
        return -min(which.start if isinstance(which, slice) else which for _, which in self.layout.values())

    def _serve(self, example: Step) -> None:
        history = {field: np.stack([value] * self._span()) for field, value in example.items()}
        signature = {field: tf.TensorSpec(value.shape, value.dtype) for field, value in self._item(history).items()}
        if self.is_queue:
            table = reverb.Table.queue(TABLE, data.CAPACITY // self.stride, signature=signature)
        else:
            table = reverb.Table(
                TABLE,
                sampler=reverb.selectors.Prioritized(data.ALPHA) if self.prioritized else reverb.selectors.Uniform(),
                remover=reverb.selectors.Fifo(),
                max_size=self.capacity,
                rate_limiter=reverb.rate_limiters.MinSize(1),
                signature=signature,
            )
        reverb.Server([table], port=_PORT + self.delayed).wait()


def read_items(*, in_flight: int, workers: int) -> tf.data.Dataset:
    return reverb.TrajectoryDataset.from_table_signature(
        ADDRESS, TABLE, max_in_flight_samples_per_worker=in_flight, num_workers_per_iterator=workers
    )
