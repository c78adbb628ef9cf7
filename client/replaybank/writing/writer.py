"""The actor's side: one step at a time."""

import struct
import sys
import time
from contextlib import suppress
from typing import Any, Self

import numpy as np

from ..calls.call import checked_count, checked_timeout
from ..calls.rows import BufferCalls, spread_priorities
from ..net.transport import Transport
from ..process.forks import restart_in_children
from ..protocol.arrays import Array, as_array, checked_mask, checked_priorities
from ..protocol.errors import InvalidRequest, ReplayError
from ..protocol.limits import MAX_PRIORITY, format_size
from ..protocol.rows.chunk import NO_PRIORITY, Chunk
from ..protocol.rows.packer import Packer
from ..protocol.rows.stream_keys import CUT, RESET, random_key
from ..protocol.schema.flags import Columns, Flag, Flags, any_set
from ..protocol.schema.roles import Roles
from ..protocol.schema.schema import PREFIX_BYTES, Schema
from ..protocol.schema.tree import flatten
from .outbox import Outbox
from .streams import VectorStreams, checked_autoreset

_pack_prefix = struct.Struct("<dq").pack


class Writer:
    """Copies each step and sends it within 100 ms. Its steps are one stream, so use a writer for each environment.

    One that is dropped sends its steps first. A forked or unpickled copy starts empty, with streams of its own.
    """

    _num_envs = 1
    _closed = True  # For `__del__`, until there is an outbox.

    def __init__(self, transport: Transport, calls: BufferCalls) -> None:
        self._transport = transport
        self._calls = calls
        self._start_afresh()
        self._closed = False
        restart_in_children(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self._transport, self._calls)

    def __del__(self) -> None:
        # A process pool ends its workers with a signal, and then no thread is waited for.
        if not self._closed and not sys.is_finalizing():
            self._end_streams(everything=True)
            self._outbox.flush_while_it_moves()
            self._outbox.retire()

    def _start_afresh(self) -> None:
        self._outbox = Outbox(self._transport, self._calls, self._num_envs)
        self._backlog = self._outbox.backlog
        self._packer: Packer | None = None
        self._known_schema: Schema | None = None
        self._float_flags: list[tuple[Any, int]] = []  # For each value, a function that unpacks it, and its offset.
        self._is_adding = False
        self._key = self._next_key = random_key()

    def add(self, step: Any, *, priority: Any = None, skip: Any = None) -> None:
        """Takes a nested dict. Waits only while the backlog is full. A step in `skip` is left out.

        If it raises, the step was not added. Like a skipped step, that cuts the stream: no n-step return or window
        reaches over the gap.
        """
        outbox = self._outbox
        try:
            if self._closed:
                raise InvalidRequest("the writer is closed")
            if outbox.blocked:
                outbox.make_room()
            with outbox.filling:
                if self._is_adding:
                    raise InvalidRequest("a signal handler called add in the middle of an add: use a writer of its own")
                try:
                    self._is_adding = True
                    packer = self._packer
                    if packer is None or self._known_schema is not self._calls.schema:
                        packer = self._adopt_schema(step)
                    self._put(packer, step, priority, skip)
                    self._packer = packer  # Only now, so that a first step that is refused does not fix the schema.
                except BaseException:
                    self._backlog.drop_unused_blocks()
                    if self._backlog.open:  # A Ctrl-C may have come right after the rows were put.
                        outbox.attend()
                    raise
                finally:
                    self._is_adding = False
        except BaseException:
            self.cut(step)
            raise
        if time.monotonic() >= outbox.due:
            outbox.nudge()

    def reset(self) -> None:
        """Says that the environment was reset by hand, so that an unfinished episode is not joined to the next."""
        self._next_key |= RESET
        self._end_streams()

    def cut(self, step: Any = None) -> None:
        """Says that a step is missing here. `step` is what is known of it."""
        self._next_key |= CUT
        self._end_streams()

    def flush(self, timeout: float | None = None) -> None:
        """Returns once every step added so far is stored. If it raises, the unsent steps are kept."""
        self._outbox.flush(checked_timeout(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Flushes, and raises if steps are left. It may then be called again."""
        if not self._closed:
            self._closed = True
            self._end_streams(everything=True)
        self.flush(timeout)
        self._outbox.retire()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, traceback: object) -> None:
        try:
            # After a Ctrl-C or a crash, a server that holds us back must not keep the program alive.
            self.close(None if error is None else 0.5)
        except ReplayError as unsent:
            if error is None:
                raise
            error.add_note(str(unsent))

    def _put(self, packer: Packer, step: Any, priority: Any, skip: Any) -> None:
        if skip is not None and skip is not False and checked_mask(skip, "skip", 1)[0]:
            return self.cut()
        if priority is None:
            priority = NO_PRIORITY
        else:
            self._calls.require_priorities()
            if not (isinstance(priority, float) and 0 <= priority <= MAX_PRIORITY):
                priority = checked_priorities(priority, 1)[0]
        row = packer.pack_step(step, _pack_prefix(priority, self._next_key))
        if self._float_flags:
            self._refuse_nan(packer.schema, row)
        if self._backlog.put(row):
            self._outbox.attend()
        self._next_key = self._key

    def _refuse_nan(self, schema: Schema, row: bytes) -> None:
        """NumPy would take longer than the rest of the step, so it only words the error."""
        for unpack, offset in self._float_flags:
            (flag,) = unpack(row, offset)
            if flag != flag:
                self._flags.refuse_nan(Chunk(schema, np.frombuffer(row, np.uint8)[None]).column)

    def _end_streams(self, *, everything: bool = False) -> None:
        """A window that waits for more steps is padded at a cut. This tells of one that no row may ever follow."""
        if self._calls.pads_windows and len(keys := self._stream_keys(only_ended=not everything)):
            self._outbox.end_streams(keys)

    def _stream_keys(self, *, only_ended: bool) -> Array:
        return np.array([self._key])

    def _propose_schema(self, step: Any) -> Schema:
        return self._calls.schema_for(step, batched=False)

    def _adopt_schema(self, step: Any) -> Packer:
        self._packer, self._known_schema = None, self._calls.schema
        schema = self._propose_schema(step)
        roles = Roles(self._calls.summary["roles"], schema)
        roles.check()
        self._adopt_flags(Flags(roles), schema)
        if (size := schema.raw_bytes * self._num_envs) > (max_body := self._calls.summary["max_body"]) * 0.7:
            raise InvalidRequest(
                f"a step of {format_size(size)} is too large for the server's --max-body of {format_size(max_body)}"
            )
        packer = Packer(schema, self._calls.max_block_bytes)
        self._backlog.use(packer)
        return packer

    def _adopt_flags(self, flags: Flags, schema: Schema) -> None:
        self._flags, self._float_flags = flags, []
        for column in (schema.columns[name] for name in flags.floats):
            unpack, start = struct.Struct(f"<{column.dtype.char}").unpack_from, PREFIX_BYTES + column.offset
            self._float_flags += [(unpack, at) for at in range(start, start + column.size, column.dtype.itemsize)]


class VectorWriter(Writer):
    """Takes the steps of `num_envs` environments at once, along every field's first axis. Each is a stream."""

    def __init__(self, transport: Transport, calls: BufferCalls, num_envs: int, autoreset: Any) -> None:
        self._num_envs = checked_count(num_envs, "num_envs")
        self._autoreset = checked_autoreset(autoreset)
        super().__init__(transport, calls)

    def __reduce__(self) -> tuple[Any, ...]:
        return VectorWriter, (self._transport, self._calls, self._num_envs, self._autoreset)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._streams = VectorStreams(self._num_envs)
        self._before_fillers: list[Flag] = []

    def reset(self, envs: Any = True) -> None:
        """As `Writer.reset`, for all environments or for those in the mask `envs`."""
        self._streams.reset(checked_mask(envs, "envs", self._num_envs))
        self._end_streams()

    def cut(self, step: Any = None) -> None:
        ends: Any = self._autoreset == "next_step"
        if self._before_fillers:
            with suppress(ValueError, TypeError, KeyError):
                leaves = flatten(step)
                found = self._ends(lambda name: np.atleast_1d(as_array(leaves[name][1], name)))
                ends = checked_mask(found, "flags", self._num_envs)
        self._streams.cut(ends)
        self._end_streams()

    def _put(self, packer: Packer, step: Any, priority: Any, skip: Any) -> None:
        skipped = None if skip is None else checked_mask(skip, "skip", self._num_envs)
        unwanted = self._streams.sure_to_drop(skipped) if packer.schema.groups else None
        try:
            chunk = Chunk(packer.schema, packer.pack_rows(step, self._num_envs, unwanted))
        except InvalidRequest as error:
            raise InvalidRequest(f"{error} (the writer has num_envs={self._num_envs})") from None
        if priority is not None:
            self._calls.require_priorities()
            chunk.priorities[:] = spread_priorities(priority, self._num_envs)
        if self._flags.floats:
            heeded = slice(None) if skipped is None or self._before_fillers else ~skipped
            self._flags.refuse_nan(lambda name: chunk.column(name)[heeded])
        ends = self._ends(chunk.column) if self._before_fillers else None
        rows = self._streams.select(chunk.rows, skipped, ends)
        if len(rows) and self._backlog.put(rows.reshape(-1).data):
            self._outbox.attend()
        if skipped is not None:
            self._end_streams()

    def _ends(self, columns: Columns) -> Array:
        return np.asarray(any_set(self._before_fillers, columns).all(axis=1))

    def _stream_keys(self, *, only_ended: bool) -> Array:
        return self._streams.keys(only_ended=only_ended)

    def _propose_schema(self, step: Any) -> Schema:
        return self._calls.schema_for(step, batched=True)

    def _adopt_flags(self, flags: Flags, schema: Schema) -> None:
        self._flags = flags
        if self._autoreset == "next_step":
            self._before_fillers = flags.before_fillers("autoreset='next_step'")
