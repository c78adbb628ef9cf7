"""Runs calls against several servers, blocking."""

import logging
import math
import threading
import time
import weakref
from typing import Any, Generic

from ..calls.call import Call, Result, Steps
from ..calls.rows import BufferCalls
from ..net.driver import Driver, Pending
from ..net.transport import Exchange, Transport
from ..protocol.errors import ReplayError, Unavailable
from .calls import Outages, ShardedCatalog, ShardedParameters
from .rounds import Round
from .snapshots import ShardedSnapshots

logger = logging.getLogger("replaybank")

_OPTIONAL_SECONDS = 2.0  # How long a shard may stay silent before the others go on without it.
_PROBE_SECONDS = 0.25


def driver_for(transports: list[Transport]) -> Driver:
    return Driver(*transports) if len(transports) == 1 else ShardDriver(*transports)


class ShardDriver(Driver):
    """Remembers which shards are down, and finds out when they are back."""

    def __init__(self, *transports: Transport, outages: Outages | None = None) -> None:
        super().__init__(*transports)
        self.outages = outages or Outages()
        self.catalog = ShardedCatalog(len(transports), self.outages)
        self.parameters = ShardedParameters(len(transports))
        self.snapshots = ShardedSnapshots(len(transports))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.transports, self.outages)  # A buffer's calls go on sharing the outages.

    def run(self, steps: Steps[Result], retry_seconds: float | None = None) -> Result:
        running = _Running(self, steps, retry_seconds)
        try:
            while not running.done:
                running.wait(math.inf)
        except BaseException:
            running.abandon()
            raise
        return running.result

    def ask_ahead(self, calls: BufferCalls, call: Call) -> Pending:
        return _Running(self, calls.sample(call))

    def note_down(self, shard: int, error: Unavailable) -> None:
        down = self.outages.down
        if shard not in down and down.setdefault(shard, error) is error:
            logger.warning("going on without shard %d: %s", shard, error)
            arguments = weakref.ref(self.outages), self.transports[shard], shard
            threading.Thread(target=_probe, args=arguments, name="replaybank-probe", daemon=True).start()


def _unpickled(transports: tuple[Transport, ...], outages: Outages) -> ShardDriver:
    return ShardDriver(*transports, outages=outages)


def _probe(outages: "weakref.ref[Outages]", transport: Transport, shard: int) -> None:
    while outages() is not None:
        time.sleep(_PROBE_SECONDS)
        try:
            Exchange(transport, Call("GET", "/v1/buffers"), 0.0).finish()
        except ReplayError:
            continue
        if (alive := outages()) is not None:
            alive.down.pop(shard, None)
            logger.warning("shard %d at %s is back", shard, transport.url)
        return


class _Running(Generic[Result]):
    """A call whose first requests are out as soon as it is made. It yields a `Round`, or seconds to sleep."""

    def __init__(self, driver: ShardDriver, steps: Steps[Result], retry_seconds: float | None = None) -> None:
        self._driver = driver
        self._steps = steps
        self._retry_seconds = retry_seconds
        self._exchanges: dict[int, Exchange] = {}
        self._outcomes: dict[int, Any] = {}
        self._round = Round({}, False)
        self._skipped: tuple[int, ...] = ()  # The shards that were known to be down.
        self._wake_at = 0.0
        self._all_down_since: float | None = None
        self.done = False
        self._resume(None)

    def wait(self, timeout: float) -> Result | None:
        """Works on the call for about `timeout` seconds at most."""
        if self._wake_at:
            time.sleep(min(max(self._wake_at - time.monotonic(), 0.0), timeout))
            if time.monotonic() < self._wake_at:
                return None
            self._wake_at = 0.0
            self._send(self._round)
        while self._exchanges:
            shard = next(iter(self._exchanges))
            try:
                reply = self._exchanges[shard].poll(timeout, connect=True)
                if reply is None:
                    return None
                self._outcomes[shard] = reply
            except ReplayError as error:
                self._outcomes[shard] = error
            del self._exchanges[shard]
        if self._tolerate_outages():
            self._resume(self._outcomes)
        return self.result if self.done else None

    def abandon(self) -> None:
        for exchange in self._exchanges.values():
            exchange.abandon()
        self._exchanges = {}

    def _resume(self, outcomes: Any) -> None:
        try:
            asked = self._steps.send(outcomes)
        except StopIteration as stop:
            self.result: Result = stop.value
            self.done = True
            return
        if isinstance(asked, Round):
            self._send(asked)
        else:
            self._round, self._wake_at = Round({}, False), time.monotonic() + asked

    def _send(self, asked: Round) -> None:
        self._round, self._outcomes, self._skipped = asked, {}, ()
        transports, down = self._driver.transports, self._driver.outages.down
        retry_seconds, silence = (0.0, _OPTIONAL_SECONDS) if asked.optional else (self._retry_seconds, None)
        for shard, call in asked.calls.items():
            if asked.optional and len(down) < len(transports) and (error := down.get(shard)):
                self._outcomes[shard] = error
                self._skipped += (shard,)
            else:
                self._exchanges[shard] = Exchange(transports[shard], call, retry_seconds, silence)
                self._exchanges[shard].start()

    def _tolerate_outages(self) -> bool:
        """Whether the outcomes may go to the call. With every shard down it is sent again, as to a single server."""
        driver = self._driver
        lost = {shard: outcome for shard, outcome in self._outcomes.items() if isinstance(outcome, Unavailable)}
        for shard in lost.keys() - self._skipped:
            driver.note_down(shard, lost[shard])
        if len(lost) < len(driver.transports) or not self._round.optional:
            return True
        now = time.monotonic()
        self._all_down_since = self._all_down_since or now
        waits = [call.wait for call in self._round.calls.values() if call.wait is not None]
        if now - self._all_down_since >= min(driver.transports[0].retry_seconds, *waits, math.inf):
            raise Unavailable(f"every shard is down: {lost[0]}")
        self._wake_at = now + _PROBE_SECONDS
        return False
