"""The latest policy parameters under one name."""

import secrets
import time
from pathlib import Path
from typing import Any

from replaybank.protocol import wire
from replaybank.protocol.errors import Conflict
from replaybank.protocol.messages import Fetched

from ..core.budget import Budget
from ..persistence.journal import SEGMENT_BYTES
from ..persistence.log import Log
from ..persistence.records import Kind, record
from .waiters import Caller, Waiters


class Parameters:
    """Each version is logged whole, so only the newest segment that has one is needed."""

    def __init__(self, name: str, folder: Path, budget: Budget) -> None:
        self.log = Log(folder)
        self.waiters = Waiters(f"parameters '{name}'")
        self.version = 0
        self.nonce: str | None = None  # Of the latest version, and None while there is none.
        self._tree: Any = None
        self._fault: str | None = None
        self._holder = f"parameter set '{name}'"
        self._name = name
        self._budget = budget
        self.nbytes = 0
        self._segment = 0  # Where the latest version is.

    @property
    def is_behind(self) -> bool:
        return self.log.unsynced > 0

    def recover(self) -> bool:
        """False if the first publish was never finished."""
        newest = None
        for records, _ in self.log.read():
            for index in (records.kinds == Kind.PARAMETERS).nonzero()[0][-1:]:
                newest, self._segment = (records, index), self.log.number
        if newest:
            latest = newest[0].message(newest[1])
            self.version, self.nonce, self._tree = latest["version"], latest["nonce"], latest["tree"]
            self.nbytes = int(newest[0].sizes[newest[1]])
            self._budget.assign(self._holder, self.nbytes)
            self.log.reopen()
        return newest is not None

    def successor(self, folder: Path, fault: str) -> "Parameters":
        """For a log that cannot be read. Its last version is unknown, so the next is taken from the clock."""
        fresh = Parameters(self._name, folder, self._budget)
        fresh.version, fresh._fault = int(time.time() * 1000), fault
        return fresh

    def fetch(self, newer_than: int) -> Fetched:
        if self._fault:
            raise Conflict(f"parameters '{self._name}' must be published again: {self._fault}")
        if self.version > max(newer_than, 0):
            return {"version": self.version, "tree": self._tree}
        return {"version": self.version}

    async def until_writable(self, caller: Caller) -> None:
        await self.waiters.until_clear("publish", None, self.log.why_not_write, caller)

    def publish(self, tree: Any, least_version: int, nonce: str | None) -> int:
        self._store(max(self.version + 1, least_version), nonce or secrets.token_hex(8), tree)
        return self.version

    def renumber(self, least_version: int) -> int:
        """For when this server has lost versions that its actors still hold, and has given out lower ones since."""
        if self.nonce and self.version < least_version:
            self._store(least_version, self.nonce, self._tree)
        return self.version

    def _store(self, version: int, nonce: str, tree: Any) -> None:
        payload = wire.encode({"version": version, "nonce": nonce, "tree": tree})
        wire.require_decodable(payload)
        self._budget.check(self._holder, size := sum(map(len, payload)))
        if self.log.sizes.get(self.log.number, SEGMENT_BYTES) >= SEGMENT_BYTES:
            self.log.roll(None, record(Kind.PARAMETERS, payload))
        else:
            self.log.write(record(Kind.PARAMETERS, payload))
        self._budget.assign(self._holder, size)
        self.version, self.nonce, self._tree, self._fault = version, nonce, tree, None
        self.nbytes, self._segment = size, self.log.number

    async def keep_up(self, *, closing: bool = False) -> None:
        if self.log.sizes:
            needed = self._segment
            await self.log.sync()
            await self.log.drop_before(needed)
