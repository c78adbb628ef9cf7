"""Where a batch came from, in a form that holds no token."""

from typing import Any

from ..calls.rows import BufferCalls, Updated
from ..net.address import Address
from ..net.transport import Transport, token_in_use
from ..sharding.driver import driver_for


class Origin:
    """Sends a pickled batch's priorities, with the token that this process has for the server, or the default."""

    def __init__(self, transports: tuple[Transport, ...], calls: BufferCalls) -> None:
        self._servers = [(each.url, each.address.ca_file, each.retry_seconds) for each in transports]
        self._calls = calls

    def __call__(self, ids: Any, priorities: Any) -> Updated:
        transports = [
            Transport(Address.parse(url, token_in_use(url), ca_file), retry_seconds)
            for url, ca_file, retry_seconds in self._servers
        ]
        return driver_for(transports).run(self._calls.send_priorities(self._calls.priority_update(ids, priorities)))
