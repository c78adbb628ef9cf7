"""The latest policy parameters under each name."""

import logging
import secrets
import time
from pathlib import Path
from typing import Any

from replaybank.protocol import wire
from replaybank.protocol.errors import Conflict, OutOfSpace, ReplayError
from replaybank.protocol.limits import MAX_PARAMETER_NAMES, checked_name
from replaybank.protocol.messages import Fetched

from ..core.budget import Budget
from ..core.receipts import Receipts, RequestId
from ..persistence.files.directory import DataDirectory
from ..persistence.files.log import Log
from ..persistence.files.records import Kind, record
from ..persistence.journal import SEGMENT_BYTES
from .waiters import Caller, Waiters

logger = logging.getLogger("replaybank")


class Parameters:
    """Each version is logged whole, so only the newest segment that has one is needed."""

    def __init__(self, name: str, log: Log, budget: Budget) -> None:
        self.log = log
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
        fresh = Parameters(self._name, Log(folder, self.log.disk), self._budget)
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
        if not self.log.disk.is_temporary:
            self._write(record(Kind.PARAMETERS, payload))
        self._budget.assign(self._holder, size)
        self.version, self.nonce, self._tree, self._fault = version, nonce, tree, None
        self.nbytes, self._segment = size, self.log.number

    def _write(self, parts: list[Any]) -> None:
        if self.log.is_open and self.log.sizes[self.log.number] < SEGMENT_BYTES:
            self.log.write(parts)
        else:
            self.log.roll(None, parts)

    async def keep_up(self, *, closing: bool = False) -> None:
        if self.log.sizes:
            needed = self._segment
            await self.log.sync()
            await self.log.drop_before(needed)


class Publications:
    """The parameters of one server, `by_name`."""

    def __init__(self, data: DataDirectory, budget: Budget, receipts: Receipts) -> None:
        self.by_name: dict[str, Parameters] = {}
        self._data, self._budget, self._receipts = data, budget, receipts
        for name, folders in data.folders("parameters").items():
            self._recover(name, folders[0])

    async def publish(self, name: str, tree: Any, least_version: int, nonce: str | None, caller: Caller) -> int:
        parameters = self.by_name.get(checked_name(name))
        if parameters is None:
            if len(self.by_name) >= MAX_PARAMETER_NAMES:
                raise OutOfSpace(f"the server is at its limit of {MAX_PARAMETER_NAMES} parameter names")
            parameters = Parameters(name, Log(self._data.new_folder("parameters", name), self._data.disk), self._budget)
        await parameters.until_writable(caller)
        request = RequestId.of_nonce(nonce, "publish", name)
        if receipt := self._receipts.find(request):
            return receipt.result[0]
        version = parameters.publish(tree, least_version, nonce)
        self._receipts.record(request, (version, 0))
        self.by_name[name] = parameters
        return version

    def _recover(self, name: str, folder: Path) -> None:
        parameters = Parameters(name, Log(folder, self._data.disk), self._budget)
        try:
            if not parameters.recover():
                return self._data.discard(folder)
        except Exception as error:
            trace = None if isinstance(error, ReplayError | OSError) else error
            logger.error(
                "parameters '%s' are not served until they are published again: %s", name, error, exc_info=trace
            )
            parameters = parameters.successor(self._data.new_folder("parameters", name), str(error))
        self._receipts.record(RequestId.of_nonce(parameters.nonce, "publish", name), (parameters.version, 0))
        self.by_name[name] = parameters
