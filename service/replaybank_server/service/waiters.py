"""Callers who wait for a condition. They hold no thread, and leave when they time out or hang up."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Any

from replaybank.protocol.errors import ReplayError, Timeout, Unavailable
from replaybank.protocol.schema.schema import Schema

logger = logging.getLogger("replaybank")

_LOG_SECONDS = 10.0
_COPIES = 3
PIECE_BYTES = 2**20

# Why a call cannot go ahead now, or None.
Obstacle = Callable[[], str | None]


@dataclass(slots=True)
class Caller:
    """`hung_up` returns when the connection is lost. `waited` is the time spent in earlier requests of this call.

    One that `takes_pieces` can be sent blocks as they are read. With the disk's `proof` it can read them itself.
    """

    hung_up: Callable[[], Awaitable[Any]]
    check_room: Callable[[int], None]  # For a reply that holds so many bytes of memory.
    timeout: float | None = None
    waited: float = 0.0
    takes_pieces: bool = False
    proof: bytes | None = None

    def check_room_for(self, rows: int, schema: Schema) -> None:
        if not self.takes_pieces:  # The rows are decoded, and then encoded.
            self.check_room(rows * _COPIES * schema.raw_bytes)
        elif schema.groups:
            self.check_room(rows * schema.width + min(rows * schema.raw_bytes, PIECE_BYTES))
        else:
            self.check_room(rows * schema.width)


class _Waiter:
    def __init__(self, obstacle: Obstacle, reason: str, since: float) -> None:
        self._obstacle = obstacle
        self.reason = reason
        self.since = since
        self.woken: asyncio.Future[None] = asyncio.Future()

    def may_go(self) -> bool:
        try:
            reason = self._obstacle()
        except ReplayError:  # The waiter's own error, which it meets again when it wakes.
            return True
        self.reason = reason or self.reason
        return reason is None


class Waiters:
    """Callers with the same condition form a line. Only its first is woken, and wakes the next as it leaves."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._lines: dict[tuple[str, Hashable], dict[_Waiter, None]] = {}
        self._dismissal: ReplayError | None = None
        self._logged_at = 0.0

    async def until_clear(self, call: str, condition: Hashable, obstacle: Obstacle, caller: Caller) -> None:
        """Returns once `obstacle` gives None, with nothing run in between."""
        reason = obstacle()
        if reason is None:
            return
        started = time.monotonic()
        deadline = math.inf if caller.timeout is None else started + caller.timeout
        waiter = _Waiter(obstacle, reason, started - caller.waited)
        line = self._lines.setdefault((call, condition), {})
        line[waiter] = None
        asyncio.get_running_loop().call_soon(self.wake)  # A learner that lacks rows frees the writers.
        hung_up = asyncio.ensure_future(caller.hung_up())
        try:
            while reason is not None and not self._dismissal:
                now = time.monotonic()
                story = f"{call} has waited {now - waiter.since:.3g} s on {self._subject}: {reason}"
                if now >= max(waiter.since, self._logged_at) + _LOG_SECONDS:
                    self._logged_at = now
                    logger.info("%s", story)
                if now >= deadline:
                    raise Timeout(story)
                pause = min(deadline - now, _LOG_SECONDS)
                await asyncio.wait((waiter.woken, hung_up), timeout=pause, return_when=asyncio.FIRST_COMPLETED)
                if hung_up.done():
                    raise Unavailable("the caller hung up")
                waiter.woken = asyncio.Future()
                reason = None if self._dismissal else obstacle()
            self.require_open()
        finally:
            hung_up.cancel()
            del line[waiter]
            if not line:
                del self._lines[call, condition]
            asyncio.get_running_loop().call_soon(self.wake)

    def require_open(self) -> None:
        if self._dismissal:
            raise type(self._dismissal)(str(self._dismissal))

    def conditions(self, call: str) -> list[Any]:
        return [condition for waiting_call, condition in self._lines if waiting_call == call]

    def wake(self) -> None:
        """Call after any change that may have removed an obstacle."""
        if not self._lines:
            return
        for line in self._lines.values():
            first = next(iter(line))
            if not first.woken.done() and first.may_go():
                first.woken.set_result(None)

    def dismiss(self, error: ReplayError) -> None:
        """Ends every wait, now and later, with `error`."""
        self._dismissal = error
        for line in self._lines.values():
            for waiter in line:
                if not waiter.woken.done():
                    waiter.woken.set_result(None)

    def describe(self) -> list[dict[str, Any]]:
        now = time.monotonic()
        return [
            {
                "call": call,
                "callers": len(line),
                "seconds": now - min(waiter.since for waiter in line),
                "reason": next(iter(line)).reason,
            }
            for (call, _), line in self._lines.items()
        ]
