"""The names on a server."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from . import calls
from .address import DEFAULT_URL, Address
from .buffer import Buffer
from .retry import checked_timeout
from .sequences import Sequences
from .transport import Transport


class Client:
    """Safe across threads, `fork` and pickling. Make one with `connect` or `local`."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    @property
    def url(self) -> str:
        return self._transport.url

    def create(
        self,
        name: str,
        *,
        capacity: int,
        kind: Literal["circular", "prioritized"] = "circular",
        if_exists: Literal["error", "resume", "replace"] = "error",
        alpha: float = 0.6,
        eps: float = 1e-6,
        min_size: int | None = None,
        schema: Any = None,
        roles: Mapping[str, str | Sequence[str]] | None = None,
        sequences: Sequences | None = None,
        max_bytes: int | str | None = None,
        seed: int | None = None,
    ) -> Buffer:
        """Makes a buffer. `resume` keeps an existing one's rows and applies changed tuning; `replace` drops them."""
        call = calls.create(
            name,
            capacity=capacity,
            kind=kind,
            if_exists=if_exists,
            alpha=alpha,
            eps=eps,
            min_size=min_size,
            schema=schema,
            roles=roles,
            sequences=sequences,
            max_bytes=max_bytes,
            seed=seed,
        )
        return Buffer(self._transport, self._transport.call(call))

    def buffer(self, name: str, *, timeout: float | None = None) -> Buffer:
        """Waits until the buffer exists, so that actors may start before the learner."""
        return Buffer(self._transport, self._transport.call(calls.find(name, timeout)))

    def buffers(self) -> dict[str, dict[str, Any]]:
        """A summary of each buffer, by name."""
        return {info["name"]: info for info in self._transport.call(calls.list_buffers())["buffers"]}

    def delete(self, name: str) -> None:
        self._transport.call(calls.delete(name))

    def close(self) -> None:
        """Closes the idle connections."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<replaybank client of {self.url}>"


def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    timeout: float | None = 60,
    ca_file: str | os.PathLike[str] | None = None,
) -> Client:
    """A client of the server at `url`. Nothing is sent until the first call.

    Defaults come from REPLAYBANK_URL, REPLAYBANK_TOKEN and REPLAYBANK_CA_FILE. `timeout` is how long an unreachable
    server is retried. `ca_file` holds the certificates to trust in place of the system's.
    """
    address = Address.parse(url or os.environ.get("REPLAYBANK_URL") or DEFAULT_URL, token, ca_file)
    return Client(Transport(address, checked_timeout(timeout)))
