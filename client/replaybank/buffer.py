"""The calls on one buffer."""

import copy
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Unpack, overload

from .batch import Batch
from .calls.call import Steps
from .calls.rows import BufferCalls, Updated
from .calls.sampling import checked_prefetch, sample_call
from .calls.snapshots import Label
from .net.driver import Driver
from .protocol.arrays import Array
from .protocol.errors import InvalidRequest
from .protocol.messages import SampleOptions
from .protocol.rows.replies import Decoded
from .protocol.schema.schema import Schema
from .reading.batches import Batches
from .reading.deliveries import SingleSample
from .reading.origin import Origin
from .writing.writer import VectorWriter, Writer

if TYPE_CHECKING:
    from .datasets.exporting import Exported


class Buffer:
    """A handle on a name. Safe across threads, `fork` and pickling."""

    def __init__(self, driver: Driver, calls: BufferCalls) -> None:
        self._driver = driver
        self._calls = calls
        self._origin = Origin(driver.transports, calls)

    @property
    def name(self) -> str:
        return self._calls.name

    @property
    def shards(self) -> list["Buffer"]:
        """Each server's part as a buffer of its own."""
        return [Buffer(shard, BufferCalls(self._calls.summary)) for shard in self._driver.shards]

    def append(
        self, rows: Any, *, priorities: Any = None, stream: str | None = None, timeout: float | None = None
    ) -> Array:
        """Stores a nested dict of arrays that share a leading axis, all or nothing, and returns the rows' ids.

        With `stream` the rows are consecutive steps that continue the stream of that name.
        """
        return self._driver.run(self._calls.append(rows, priorities, stream, timeout))

    @overload
    def writer(self) -> Writer: ...
    @overload
    def writer(self, *, num_envs: int, autoreset: Any) -> VectorWriter: ...

    def writer(self, *, num_envs: int | None = None, autoreset: Any = None) -> Writer:
        """The actor's fast path: takes one step at a time and sends them in the background.

        With `num_envs`, `autoreset` is required. "next_step" drops the filler row that follows an episode's end;
        "same_step" and "disabled" store every row.
        """
        if num_envs is None and autoreset is not None:
            raise InvalidRequest("autoreset needs num_envs")
        transport = self._driver.transports[self._driver.run(self._calls.place_writer())]
        if num_envs is None:
            return Writer(transport, self._calls)
        return VectorWriter(transport, self._calls, num_envs, autoreset)

    def sample(self, batch_size: int, *, timeout: float | None = None, **options: Unpack[SampleOptions]) -> Batch:
        """Draws rows with replacement, or takes a queue's oldest, after waiting for `min_size` of them.

        `gamma` adds `discounts`, and with `n_step` sums the rewards of that many steps. Rows whose `version` field is
        below `min_version` are passed over.
        """
        call = sample_call(self._calls, batch_size, timeout, options)
        sample = SingleSample(self._driver.transports[0], self._calls)
        try:
            batch = self._batch(sample.steps(call))
            sample.finish()
            return batch
        except BaseException as error:
            if sample.may_have_drawn(error):
                sample.give_back()
            raise

    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int | None = None,
        timeout: float | None = None,
        **options: Unpack[SampleOptions],
    ) -> Batches:
        """The learner's fast path: endless batches, `prefetch` of them requested ahead.

        That is by default 2, with a `seed` 1, and from a queue none.
        """
        call = sample_call(self._calls, batch_size, timeout, options)
        return Batches(self._driver, self._calls, call, checked_prefetch(self._calls, prefetch))

    def update_priorities(self, ids: Any, priorities: Any) -> Updated:
        """For a repeated id the last value wins. Rows that are gone count as stale."""
        return self._driver.run(self._calls.send_priorities(self._calls.priority_update(ids, priorities)))

    def update(self, ids: Any, rows: Any) -> Updated:
        """Overwrites the fields named in `rows`, whose leading axes are those of `ids` (say, `batch.step_ids`)."""
        return self._driver.run(self._calls.update(ids, rows))

    def get(self, ids: Any) -> Batch:
        """Rows by id. Raises NotFound if one is gone."""
        return self._batch(self._calls.get(ids))

    def at(self, positions: Any) -> Batch:
        """Rows by position, from a list or a slice. The oldest row is 0 and the newest -1."""
        return self._batch(self._calls.at(positions))

    def info(self, fields: Iterable[str] = ()) -> dict[str, Any]:
        """Settings, schema, size, bytes, counters, rates, who waits, and episode statistics with those of `fields`."""
        return self._driver.run(self._calls.info(fields))

    def export(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> "Exported":
        """Writes the settings, rows, streams and priorities to an .npz file. Actors and learners may go on."""
        from .datasets.exporting import export

        return export(self._driver, self._calls, path, overwrite)

    def snapshot(self, label: Label, *, replace: bool = False) -> dict[str, Any]:
        """Keeps the exact state on the server's disk, for `Client.restore`. Returns its `time`, `size` and `bytes`.

        The steps and priorities that this process has not sent yet are sent first.
        """
        self._driver.settle(self.name)
        return self._driver.run(self._driver.snapshots.take(self.name, label, replace))

    def snapshots(self) -> dict[str, dict[str, Any]]:
        """By label, oldest first."""
        return self._driver.run(self._driver.snapshots.describe(self.name))

    def drop_snapshot(self, label: Label) -> None:
        self._driver.run(self._driver.snapshots.drop(self.name, label))

    def clear(self) -> None:
        """Drops every row. Settings and schema stay."""
        self._driver.run(self._calls.clear())

    def __len__(self) -> int:
        return self._driver.run(self._calls.refresh())["size"]

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<replaybank buffer '{self.name}' at {self._driver.url}>"

    def _proposing(self, amend: Callable[[Schema], Schema]) -> "Buffer":
        """A handle that amends the schema which a first step suggests."""
        calls = copy.copy(self._calls)
        calls.amend_proposal = amend
        return Buffer(self._driver, calls)

    def _batch(self, steps: Steps[Decoded]) -> Batch:
        return Batch(self._driver.run(steps), self.update_priorities, self._origin)
