"""A private server in a child process."""

import importlib.util
import os
import signal
import subprocess
import sys
from typing import Any

from .address import Address
from .client import Client
from .driver import Driver
from .protocol.errors import ReplayError, Unavailable
from .transport import Transport

_SERVER_MODULES = ("fastapi", "numba", "pydantic", "uvicorn", "uvloop")
_STOP_SECONDS = 10.0


def server_command() -> list[str]:
    if missing := [module for module in _SERVER_MODULES if importlib.util.find_spec(module) is None]:
        raise ReplayError(
            f"the server needs the 'server' extra ({', '.join(missing)} not found): pip install 'replaybank[server]'"
        )
    # -P keeps a user's own queue.py or random.py out of the server.
    return [sys.executable, "-P", "-m", "replaybank_server"]


class LocalClient(Client):
    """A client that owns its server. A forked or unpickled copy only uses it."""

    def __init__(self, driver: Driver, server: subprocess.Popen[str]) -> None:
        super().__init__(driver)
        self._server = server
        self._owner = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._driver,)

    @property
    def pid(self) -> int:
        """The server's process id."""
        return self._server.pid

    def close(self) -> None:
        """Stops the server, which removes its temporary storage."""
        super().close()
        if os.getpid() == self._owner:
            self._driver.transports[0].patience = 0.0  # It will not come back.
            _stop(self._server)


def local(**settings: Any) -> LocalClient:
    """Starts a server on a free loopback port. It stops when the client is closed or this process ends.

    `settings` are the flags of `replaybank serve`, such as `max_memory="8GB"`. The REPLAYBANK_* variables are ignored.
    """
    settings = {"port": 0, **{name: value for name, value in settings.items() if value is not None}}
    token = str(settings.pop("token", ""))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("REPLAYBANK_")}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    server = subprocess.Popen(
        [*server_command(), f"--parent={os.getpid()}", *flags],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        text=True,
        env=environment | {"REPLAYBANK_TOKEN": token},
        start_new_session=True,  # A Ctrl-C at the terminal must leave it up for the writers' last rows.
    )
    assert server.stdout is not None
    try:
        with server.stdout:
            url = server.stdout.readline().strip()
        if not url:
            raise Unavailable(f"the local server ended with status {server.wait()}; its message is on stderr")
        return LocalClient(Driver([Transport(Address.parse(url, token, settings.get("tls_cert")), 60.0)]), server)
    except BaseException:
        _stop(server)
        raise


def _stop(server: subprocess.Popen[str]) -> None:
    server.send_signal(signal.SIGTERM)
    try:
        server.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
