"""The names on a server."""

import os
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

from .buffer import Buffer
from .calls.call import checked_timeout
from .calls.catalog import Settings
from .calls.snapshots import Label
from .net.address import addresses
from .net.driver import Driver
from .net.transport import Transport
from .protocol.errors import InvalidRequest
from .sharding.driver import driver_for

if TYPE_CHECKING:
    from .aio import AsyncClient


class Client:
    """Safe across threads, `fork` and pickling. Make one with `connect` or `local`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @property
    def url(self) -> str:
        """Shards are separated by commas."""
        return self._driver.url

    def create(self, name: str, *, capacity: int, **settings: Unpack[Settings]) -> Buffer:
        """Makes a buffer, by default a circular one.

        If the name is taken, `if_exists="resume"` keeps its rows and applies the new settings; `"replace"` drops them.
        """
        return Buffer(self._driver, self._driver.run(self._driver.catalog.create(name, capacity, **settings)))

    def import_dataset(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        capacity: int | None = None,
        extras: bool = True,
        **settings: Unpack[Settings],
    ) -> Buffer:
        """Makes a buffer from an export, a D4RL-style .npz or HDF5 file or a Minari dataset, all or nothing.

        `settings` are those of `create`, and override an export's. The capacity is by default enough for every row.
        `extras=False` leaves out the infos and other extra arrays of a D4RL-style or Minari dataset.
        """
        from .datasets.importing import import_dataset

        return Buffer(self._driver, import_dataset(self._driver, name, path, capacity, extras, settings))

    def buffer(self, name: str, *, timeout: float | None = None) -> Buffer:
        """Waits until the buffer exists, so that actors may start before the learner."""
        return Buffer(self._driver, self._driver.run(self._driver.catalog.find(name, timeout)))

    def buffers(self) -> dict[str, dict[str, Any]]:
        """Each buffer's info, without the episode statistics, by name."""
        return self._driver.run(self._driver.catalog.list_buffers())

    def snapshots(self, name: str) -> dict[str, dict[str, Any]]:
        """As `Buffer.snapshots`, also for a buffer that is damaged."""
        return self._driver.run(self._driver.snapshots.describe(name))

    def restore(self, name: str, label: Label, *, into: str | None = None) -> Buffer:
        """Makes the buffer what it was at that snapshot. With `into`, a free name, that is a fork and `name` stays."""
        if into in (None, name):
            self._driver.settle(name)  # Or what was added before would arrive after.
        summary = self._driver.run(self._driver.snapshots.restore(name, label, into))
        return Buffer(self._driver, self._driver.catalog.open(summary))

    def delete(self, name: str) -> None:
        """With its snapshots."""
        self._driver.run(self._driver.catalog.delete(name))

    def rename(self, name: str, to: str, *, replace: bool = False) -> None:
        """Gives a buffer another name. With `replace` it takes the place of the one called `to`, in one step."""
        self._driver.run(self._driver.catalog.rename(name, to, replace=replace, nonce=secrets.token_hex(8)))

    def publish(self, name: str, tree: Any) -> int:
        """Stores policy parameters: nested dicts, lists and tuples of arrays or tensors. Returns their version."""
        return self._driver.run(self._driver.parameters.publish(name, tree))

    def fetch(self, name: str, *, newer_than: int | None = None) -> tuple[int, Any] | None:
        """The latest `(version, tree)`, or None if there is nothing newer. It never waits for a version."""
        return self._driver.run(self._driver.parameters.fetch(name, newer_than))

    def close(self) -> None:
        """Closes the idle connections."""
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<replaybank client of {self.url}>"


def connect(
    url: str | Sequence[str] | None = None,
    *,
    token: str | None = None,
    timeout: float | None = 60,
    ca_file: str | os.PathLike[str] | None = None,
) -> Client:
    """A client of the server at `url`, or of the shards in a list of URLs. Nothing is sent until the first call.

    Defaults come from REPLAYBANK_URL, REPLAYBANK_TOKEN and REPLAYBANK_CA_FILE. `timeout` is how long an unreachable
    server is retried. `ca_file` holds the certificates to trust in place of the system's.
    """
    retry_seconds = checked_timeout(timeout)
    return Client(driver_for([Transport(address, retry_seconds) for address in addresses(url, token, ca_file)]))


def connect_async(
    url: str | None = None,
    *,
    token: str | None = None,
    timeout: float | None = 60,
    ca_file: str | os.PathLike[str] | None = None,
) -> "AsyncClient":
    """As `connect`, for asyncio and one server."""
    from .aio import AsyncClient  # httpx would double the time that `import replaybank` takes.

    address, *others = addresses(url, token, ca_file)
    if others:
        raise InvalidRequest("the asyncio client takes one URL; for shards use rb.connect")
    return AsyncClient(address, checked_timeout(timeout))
