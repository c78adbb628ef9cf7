"""The buffers of one server, by name."""

import secrets
from collections import deque

from replaybank.protocol.errors import Conflict, NeverCreated, NotFound, OutOfSpace, Timeout, Unavailable
from replaybank.protocol.limits import MAX_BUFFERS, checked_name
from replaybank.protocol.schema import Schema

from .core.buffer import Buffer
from .core.memory import Budget
from .core.settings import Settings
from .hosted import Hosted
from .waiters import Caller, Waiters

# Below 2**52 ids stay exact in JSON, and two buffers' ranges all but never meet.
_ID_BITS = 52


class Bank:
    def __init__(self, max_memory: int, max_body: int) -> None:
        self.budget = Budget(max_memory)
        self.max_body = max_body
        self.hosted: dict[str, Hosted] = {}
        self._waiters = Waiters("the server")
        self._deletions: deque[str] = deque(maxlen=1024)

    def create(self, name: str, settings: Settings, schema: Schema | None, if_exists: str, nonce: str | None) -> Hosted:
        """A repeat of the request with the same `nonce` changes nothing."""
        old = self.hosted.get(checked_name(name))
        if old and nonce and old.nonce == nonce:
            return old
        if old and if_exists == "error":
            raise Conflict(
                f"buffer '{name}' exists: pass if_exists='resume' to keep its rows or 'replace' to drop them"
            )
        if old and if_exists == "resume":
            old.resume(settings, schema)
            return old
        if not old and len(self.hosted) >= MAX_BUFFERS:
            raise OutOfSpace(f"the server is at its limit of {MAX_BUFFERS} buffers")
        hosted = Hosted(Buffer(name, settings, secrets.randbits(_ID_BITS)), self.budget, nonce)
        hosted.lay_out(schema)
        self.hosted[name] = hosted
        if old:
            old.waiters.dismiss(Unavailable(f"buffer '{name}' was replaced: ask again"))
        self._waiters.wake()
        return hosted

    def find(self, name: str) -> Hosted:
        try:
            return self.hosted[name]
        except KeyError:
            raise NotFound(self._absence(checked_name(name))) from None

    async def wait_for(self, name: str, caller: Caller) -> Hosted:
        checked_name(name)
        try:
            await self._waiters.until_clear(
                "a caller", name, lambda: None if name in self.hosted else self._absence(name), caller
            )
        except Timeout:
            raise NeverCreated(self._absence(name)) from None
        return self.hosted[name]

    def delete(self, name: str, nonce: str | None) -> None:
        if nonce in self._deletions:
            return
        hosted = self.find(name)
        del self.hosted[name]
        self.budget.assign(hosted.holder, 0)
        hosted.waiters.dismiss(NotFound(f"buffer '{name}' was deleted"))
        if nonce:
            self._deletions.append(nonce)

    def tick(self) -> None:
        """Call once a second."""
        for hosted in self.hosted.values():
            hosted.tick()

    def dismiss_waiters(self) -> None:
        for waiters in (self._waiters, *(hosted.waiters for hosted in self.hosted.values())):
            waiters.dismiss(Unavailable("the server is stopping"))

    def _absence(self, name: str) -> str:
        others = f"; there are {', '.join(sorted(self.hosted)[:10])}" if self.hosted else ""
        return f"there is no buffer '{name}'{others}"
