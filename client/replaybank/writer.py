"""The actor's side: one step at a time."""

import struct
import time
from typing import Any, Self

from .calls import BufferCalls
from .forks import restart_in_children
from .outbox import Outbox
from .protocol.arrays import checked_priorities
from .protocol.chunk import NO_PRIORITY, StepPacker
from .protocol.errors import InvalidRequest, ReplayError
from .protocol.limits import MAX_PRIORITY, format_size
from .protocol.schema import Schema
from .retry import checked_timeout
from .transport import Transport

_pack_prefix = struct.Struct("<dq").pack


class Writer:
    """Copies each step and sends it within 100 ms. A forked or unpickled copy starts empty."""

    def __init__(self, transport: Transport, calls: BufferCalls) -> None:
        self._transport = transport
        self._calls = calls
        self._closed = False
        self._start_afresh()
        restart_in_children(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, (self._transport, self._calls)

    def _start_afresh(self) -> None:
        self._outbox = Outbox(self._transport, self._calls)
        self._packer: StepPacker | None = None
        self._known_schema: Schema | None = None

    def add(self, step: Any, *, priority: Any = None) -> None:
        """Takes a nested dict. Waits only while the backlog is full. If it raises, the step was not added."""
        outbox = self._outbox
        if self._closed:
            raise InvalidRequest("the writer is closed")
        if outbox.blocked:
            outbox.make_room()
        prefix = _pack_prefix(NO_PRIORITY if priority is None else self._checked_priority(priority), 0)
        with outbox.filling:
            packer = self._packer
            if packer is None or self._known_schema is not self._calls.schema:
                packer = self._adopt_schema(step)
            outbox.put(packer.pack(step, prefix))
        if time.monotonic() >= outbox.due:
            outbox.nudge()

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

    def _checked_priority(self, priority: Any) -> float:
        self._calls.require_priorities()
        if isinstance(priority, float) and 0 <= priority <= MAX_PRIORITY:
            return priority
        return checked_priorities(priority, 1)[0]

    def _adopt_schema(self, step: Any) -> StepPacker:
        known = self._calls.schema
        schema = self._calls.schema_for(step, batched=False)
        if schema.raw_bytes > self._calls.max_body * 0.7:
            raise InvalidRequest(
                f"a step of {format_size(schema.raw_bytes)} is too large for the server's "
                f"--max-body of {format_size(self._calls.max_body)}"
            )
        packer = StepPacker(schema)
        if known is None:
            packer.pack(step, b"")  # A first step that is refused must not fix the schema.
        self._outbox.use(schema)
        self._packer, self._known_schema = packer, known
        return packer
