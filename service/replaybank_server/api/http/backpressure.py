"""Keeping overload from reaching the learners, or the server's memory."""

import asyncio
from collections import deque

from replaybank.protocol.errors import OutOfSpace, Unavailable
from replaybank.protocol.limits import format_size

from ...core.budget import Budget

LARGE_BYTES = 2**17  # Below this a body costs no more than its connection's buffers.
_APPENDS_PER_TURN = 4


class AppendGate:
    """Lets a few appends through in each turn of the event loop, in order. Any other request goes ahead of them."""

    def __init__(self) -> None:
        self._passed = 0
        self._line: deque[asyncio.Future[None]] = deque()

    async def enter(self, *, after_others: bool = False) -> None:
        if not self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._passed += 1
        if self._passed > _APPENDS_PER_TURN or self._line or after_others:
            self._line.append(turn := asyncio.Future[None]())
            await turn

    def _next_turn(self) -> None:
        self._passed = min(len(self._line), _APPENDS_PER_TURN)
        for _ in range(self._passed):
            if not (turn := self._line.popleft()).done():
                turn.set_result(None)
        if self._passed:
            asyncio.get_running_loop().call_soon(self._next_turn)


class Allowance:
    """The bytes that large request bodies may hold between them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = 0
        self.is_crowded = False
        self._line: deque[tuple[int, asyncio.Future[None]]] = deque()

    async def reserve(self, size: int) -> None:
        """Waits for room, in order. Meanwhile the body stays with its sender."""
        self._line.append((size, turn := asyncio.Future[None]()))
        self.release(0)
        await turn

    def release(self, size: int) -> None:
        self._held -= size
        while self._line and self._held + self._line[0][0] <= self._limit:
            size, turn = self._line.popleft()
            if not turn.done():
                self._held += size
                turn.set_result(None)
        self.is_crowded = self._held > self._limit // 2


class Traffic:
    """Appends, other requests and replies each have `limit` bytes, so that waiting actors never keep a learner out."""

    def __init__(self, limit: int, budget: Budget) -> None:
        self._budget = budget
        self.append_gate = AppendGate()
        self.appends, self.others = Allowance(limit), Allowance(limit)
        self.reply_bytes = 0
        self._limit = limit

    def check_room(self, reply_bytes: int) -> None:
        """One reply may also use the memory that no buffer has."""
        if reply_bytes < LARGE_BYTES:
            return
        room = self._limit + max(self._budget.limit - self._budget.used, 0)
        if reply_bytes > room:
            raise OutOfSpace(
                f"this reply would take {format_size(reply_bytes)} of the server's memory, and its --max-memory leaves "
                f"{format_size(room)} for that: ask for fewer rows at once"
            )
        if self.reply_bytes > self._limit:
            raise Unavailable("too many large replies are waiting for their readers")
