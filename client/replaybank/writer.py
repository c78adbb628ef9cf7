"""The actor's side: one step at a time."""

import struct
import time
from contextlib import suppress
from typing import Any, Self

from .calls.rows import BufferCalls, spread_priorities
from .calls.steps import checked_count
from .forks import restart_in_children
from .lanes import Lanes, checked_autoreset
from .outbox import Outbox
from .protocol.arrays import as_array, checked_mask, checked_priorities
from .protocol.chunk import NO_PRIORITY, Chunk
from .protocol.errors import InvalidRequest, ReplayError
from .protocol.limits import MAX_PRIORITY, format_size
from .protocol.packer import Packer
from .protocol.roles import episode_ends
from .protocol.schema import Schema
from .protocol.stream_keys import CUT, RESET, random_key
from .protocol.tree import flatten
from .retry import checked_timeout
from .transport import Transport

_pack_prefix = struct.Struct("<dq").pack


class Writer:
    """Copies each step and sends it within 100 ms. Its steps are one stream, so use a writer for each environment.

    A forked or unpickled copy starts empty, with streams of its own.
    """

    _num_envs = 1

    def __init__(self, transport: Transport, calls: BufferCalls) -> None:
        self._transport = transport
        self._calls = calls
        self._closed = False
        self._start_afresh()
        restart_in_children(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self._transport, self._calls)

    def _start_afresh(self) -> None:
        self._outbox = Outbox(self._transport, self._calls, self._num_envs)
        self._packer: Packer | None = None
        self._known_schema: Schema | None = None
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
                packer = self._packer
                if packer is None or self._known_schema is not self._calls.schema:
                    packer = self._adopt_schema(step)
                self._put(packer, step, priority, skip)
                self._packer = packer  # Only now, so that a first step that is refused does not fix the schema.
        except BaseException:
            self.cut(step)
            raise
        if time.monotonic() >= outbox.due:
            outbox.nudge()

    def reset(self) -> None:
        """Says that the environment was reset by hand, so that an unfinished episode is not joined to the next."""
        self._next_key |= RESET

    def cut(self, step: Any = None) -> None:
        """Says that a step is missing here. `step` is what is known of it."""
        self._next_key |= CUT

    def flush(self, timeout: float | None = None) -> None:
        """Returns once every step added so far is stored. If it raises, the unsent steps are kept."""
        self._outbox.flush(checked_timeout(timeout))

    def close(self, timeout: float | None = None) -> None:
        """Flushes, and raises if steps are left. It may then be called again."""
        self._closed = True
        self.flush(timeout)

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
        self._outbox.put(packer.pack_step(step, _pack_prefix(priority, self._next_key)))
        self._next_key = self._key

    def _propose_schema(self, step: Any) -> Schema:
        return self._calls.schema_for(step, batched=False)

    def _adopt_schema(self, step: Any) -> Packer:
        self._packer, self._known_schema = None, self._calls.schema
        schema = self._propose_schema(step)
        self._calls.roles.check(schema)
        if (size := schema.raw_bytes * self._num_envs) > (max_body := self._calls.summary["max_body"]) * 0.7:
            raise InvalidRequest(
                f"a step of {format_size(size)} is too large for the server's --max-body of {format_size(max_body)}"
            )
        packer = Packer(schema)
        self._outbox.use(packer)
        return packer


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
        self._lanes = Lanes(self._num_envs)

    def reset(self, envs: Any = True) -> None:
        """As `Writer.reset`, for all environments or for those in the mask `envs`."""
        self._lanes.reset(checked_mask(envs, "envs", self._num_envs))

    def _put(self, packer: Packer, step: Any, priority: Any, skip: Any) -> None:
        try:
            chunk = Chunk(packer.schema, packer.pack_rows(step, self._num_envs))
        except InvalidRequest as error:
            raise InvalidRequest(f"{error} (the writer has num_envs={self._num_envs})") from None
        if priority is not None:
            self._calls.require_priorities()
            chunk.priorities[:] = spread_priorities(priority, self._num_envs)
        skipped = None if skip is None else checked_mask(skip, "skip", self._num_envs)
        ends = episode_ends([chunk.column(name) for name in self._flags]) if self._flags else None
        rows = self._lanes.select(chunk.rows, skipped, ends)
        if len(rows):
            self._outbox.put(rows.reshape(-1).data)

    def cut(self, step: Any = None) -> None:
        ends: Any = True
        with suppress(ValueError, TypeError):
            leaves, names = flatten(step), map(self._calls.roles.name, ("terminated", "truncated"))
            flags = [as_array(leaves[name][1], name) for name in names if name in leaves]
            ends = checked_mask(episode_ends(flags), "flags", self._num_envs) if flags else True
        self._lanes.cut(ends)

    def _propose_schema(self, step: Any) -> Schema:
        schema = self._calls.schema_for(step, batched=True)
        drops_fillers = self._autoreset == "next_step"
        self._flags = self._calls.roles.flags(schema, "autoreset='next_step'") if drops_fillers else []
        return schema
