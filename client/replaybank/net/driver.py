"""Runs calls against one or more servers, blocking."""

import logging
import math
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Generic

from ..calls.steps import Outcomes, Result, Steps
from ..process.forks import restart_in_children
from ..protocol.errors import ReplayError, Unavailable
from .retry import Call
from .transport import Exchange, Transport

logger = logging.getLogger("replaybank")

GOODBYE_SECONDS = 2.0  # How long tidying up may hold a program that is stopping.
_OPTIONAL_SECONDS = 2.0  # How long a shard may stay silent before the others go on without it.
_PROBE_SECONDS = 0.25


class Driver:
    """Safe across threads, forks and pickling. Remembers which shards are down, and finds out when they are back."""

    def __init__(self, transports: Sequence[Transport]) -> None:
        self.transports = list(transports)
        self._start_afresh()
        restart_in_children(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Driver, (self.transports,)

    def _start_afresh(self) -> None:
        self.down: dict[int, Unavailable] = {}

    @property
    def url(self) -> str:
        return ",".join(transport.url for transport in self.transports)

    def run(self, steps: Steps[Result], retry_seconds: float | None = None) -> Result:
        return Running(self, steps, retry_seconds).finish()

    def close(self) -> None:
        for transport in self.transports:
            transport.close()

    def note_down(self, shard: int, error: Unavailable) -> None:
        if shard not in self.down and self.down.setdefault(shard, error) is error:
            logger.warning("going on without shard %d: %s", shard, error)
            arguments = weakref.ref(self), self.transports[shard], shard
            threading.Thread(target=_probe, args=arguments, name="replaybank-probe", daemon=True).start()


def _probe(driver: "weakref.ref[Driver]", transport: Transport, shard: int) -> None:
    while driver() is not None:
        time.sleep(_PROBE_SECONDS)
        try:
            Exchange(transport, Call("GET", "/v1/buffers"), 0.0).finish()
        except ReplayError:
            continue
        if (alive := driver()) is not None:
            alive.down.pop(shard, None)
            logger.warning("shard %d at %s is back", shard, transport.url)
        return


class Running(Generic[Result]):
    """A call whose first requests are out as soon as it is made."""

    def __init__(self, driver: Driver, steps: Steps[Result], retry_seconds: float | None = None) -> None:
        self._driver = driver
        self._steps = steps
        self._retry_seconds = retry_seconds
        self._exchanges: dict[int, Exchange] = {}
        self._outcomes: Outcomes = {}
        self._calls: Mapping[int, Call] = {}
        self._skipped: tuple[int, ...] = ()  # The shards that were known to be down.
        self._wake_at = 0.0
        self._all_down_since: float | None = None
        self.done = False
        self._resume(None)

    def finish(self) -> Result:
        try:
            while not self.done:
                self.advance(math.inf)
        except BaseException:
            self.abandon()
            raise
        return self._result

    def advance(self, timeout: float) -> None:
        """Works on the call for about `timeout` seconds at most."""
        if self._wake_at:
            time.sleep(min(max(self._wake_at - time.monotonic(), 0.0), timeout))
            if time.monotonic() < self._wake_at:
                return
            self._wake_at = 0.0
            if self._calls:
                self._send(self._calls)
        while self._exchanges:
            shard = next(iter(self._exchanges))
            try:
                reply = self._exchanges[shard].poll(timeout, connect=True)
                if reply is None:
                    return
                self._outcomes[shard] = reply
            except ReplayError as error:
                self._outcomes[shard] = error
            del self._exchanges[shard]
        if len(self._driver.transports) == 1 or self._tolerate_outages():
            self._resume(self._outcomes)

    def abandon(self) -> None:
        for exchange in self._exchanges.values():
            exchange.abandon()
        self._exchanges = {}

    def _resume(self, outcomes: Any) -> None:
        try:
            asked = self._steps.send(outcomes)
        except StopIteration as stop:
            self._result: Result = stop.value
            self.done = True
            return
        if isinstance(asked, float):
            self._calls, self._wake_at = {}, time.monotonic() + asked
        else:
            self._send(asked)

    def _send(self, calls: Mapping[int, Call]) -> None:
        self._calls, self._outcomes, self._skipped = calls, {}, ()
        transports, down = self._driver.transports, self._driver.down
        for shard, call in calls.items():
            if call.optional and len(down) < len(transports) and (error := down.get(shard)):
                self._outcomes[shard] = error
                self._skipped += (shard,)
                continue
            retry_seconds, silence = (0.0, _OPTIONAL_SECONDS) if call.optional else (self._retry_seconds, None)
            self._exchanges[shard] = exchange = Exchange(transports[shard], call, retry_seconds, silence)
            try:
                exchange.start()
            except ReplayError as failure:
                self._outcomes[shard] = failure
                del self._exchanges[shard]

    def _tolerate_outages(self) -> bool:
        """Whether the outcomes may go to the call. With every shard down it is sent again, as to a single server."""
        driver = self._driver
        lost = {shard: outcome for shard, outcome in self._outcomes.items() if isinstance(outcome, Unavailable)}
        for shard in lost.keys() - self._skipped:
            driver.note_down(shard, lost[shard])
        if len(lost) < len(driver.transports) or not self._calls[0].optional:
            return True
        now = time.monotonic()
        self._all_down_since = self._all_down_since or now
        waits = [call.wait for call in self._calls.values() if call.wait is not None]
        if now - self._all_down_since >= min(driver.transports[0].retry_seconds, *waits, math.inf):
            raise Unavailable(f"every shard is down: {lost[0]}")
        self._wake_at = now + _PROBE_SECONDS
        return False
