"""Where a batch came from, in a form that holds no token."""

from typing import Any, NamedTuple

from ..calls.rows import BufferCalls, Updated
from ..net.address import Address
from ..net.driver import Driver
from ..net.transport import Transport, token_in_use


class _Server(NamedTuple):
    url: str
    ca_file: str | None
    retry_seconds: float


class Origin:
    """Sends a pickled batch's priorities, with the token that this process has for the server, or the default."""

    def __init__(self, transports: list[Transport], calls: BufferCalls) -> None:
        self._servers = [_Server(each.url, each.address.ca_file, each.retry_seconds) for each in transports]
        self._calls = calls

    def update_priorities(self, ids: Any, priorities: Any) -> Updated:
        transports = [
            Transport(Address.parse(url, token_in_use(url), ca_file), retry_seconds)
            for url, ca_file, retry_seconds in self._servers
        ]
        return Driver(transports).run(self._calls.send_priorities(self._calls.priority_update(ids, priorities)))
