"""The latest policy parameters under one name."""

import secrets
import time
from pathlib import Path
from typing import Any

from replaybank.protocol import wire
from replaybank.protocol.errors import Conflict

from ..core.storage.memory import Budget
from ..persistence.journal import SEGMENT_BYTES
from ..persistence.log import Log
from ..persistence.records import Kind, record
from .waiters import Caller, Waiters


class Parameters:
    """Each version is logged whole, so only the newest segment that has one is needed."""

    def __init__(self, name: str, folder: Path, budget: Budget) -> None:
        self.log = Log(folder)
        self.waiters = Waiters(f"parameters '{name}'")
        self.latest: dict[str, Any] = {"version": 0, "nonce": None}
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
            self.latest = newest[0].message(newest[1])
            self.nbytes = int(newest[0].sizes[newest[1]])
            self._budget.assign(self._holder, self.nbytes)
            self.log.reopen()
        return newest is not None

    def successor(self, folder: Path, fault: str) -> "Parameters":
        """For a log that cannot be read. Its last version is unknown, so the next is taken from the clock."""
        fresh = Parameters(self._name, folder, self._budget)
        fresh.latest = {"version": int(time.time() * 1000), "nonce": None, "fault": fault}
        return fresh

    def fetch(self, newer_than: int) -> dict[str, Any]:
        if "fault" in self.latest:
            raise Conflict(f"parameters '{self._name}' must be published again: {self.latest['fault']}")
        version = self.latest["version"]
        return {"version": version} | ({"tree": self.latest["tree"]} if version > max(newer_than, 0) else {})

    async def publish(self, tree: Any, least_version: int, nonce: str | None, caller: Caller) -> int:
        await self.waiters.until_clear("publish", None, self.log.why_not_write, caller)
        if nonce is None or nonce != self.latest["nonce"]:
            version = max(self.latest["version"] + 1, least_version)
            self._store({"version": version, "nonce": nonce or secrets.token_hex(8), "tree": tree})
        return self.latest["version"]

    async def renumber(self, least_version: int, caller: Caller) -> int:
        """For when this server has lost versions that its actors still hold, and has given out lower ones since."""
        await self.waiters.until_clear("publish", None, self.log.why_not_write, caller)
        if "tree" in self.latest and self.latest["version"] < least_version:
            self._store(self.latest | {"version": least_version})
        return self.latest["version"]

    def _store(self, latest: dict[str, Any]) -> None:
        payload = wire.encode(latest)
        wire.require_decodable(payload)
        self._budget.check(self._holder, size := sum(map(len, payload)))
        if self.log.sizes.get(self.log.number, SEGMENT_BYTES) >= SEGMENT_BYTES:
            self.log.roll(None, record(Kind.PARAMETERS, payload))
        else:
            self.log.write(record(Kind.PARAMETERS, payload))
        self._budget.assign(self._holder, size)
        self.latest, self.nbytes, self._segment = latest, size, self.log.number

    async def keep_up(self, *, closing: bool = False) -> None:
        if self.log.sizes:
            needed = self._segment
            await self.log.sync()
            await self.log.drop_before(needed)
