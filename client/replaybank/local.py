"""A private server in a child process."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from .client import Client
from .net.address import Address
from .net.driver import Driver
from .net.transport import Transport
from .process.arguments import without_value
from .protocol.errors import InvalidRequest, ReplayError, Unavailable

_SERVER_MODULES = ("fastapi", "numba", "prometheus_client", "pydantic", "uvicorn", "uvloop")
_STOP_SECONDS = 30.0
_BAD_FLAGS = 2  # argparse's exit status.


def server_command() -> list[str]:
    if missing := [module for module in _SERVER_MODULES if importlib.util.find_spec(module) is None]:
        raise ReplayError(
            f"the server needs the 'server' extra ({', '.join(missing)} not found): pip install 'replaybank[server]'"
        )
    # -P keeps a user's own queue.py or random.py out of the server.
    return [sys.executable, "-P", "-m", "replaybank_server"]


@dataclass(frozen=True)
class StartedServer:
    process: subprocess.Popen[str]
    url: str
    token: str = field(repr=False)  # The one that it was given, or else the one that it had to make, if any.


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
            self._driver.transports[0].retry_seconds = 0.0  # It will not come back.
            stop_server(self._server)


def local(**settings: Any) -> LocalClient:
    """Starts a server on a free loopback port. It stops when the client is closed or this process ends.

    Without a `data_dir` it keeps no log, and its files go with it.

    `settings` are the flags of `replaybank serve`, such as `max_memory="8GB"`. The REPLAYBANK_* variables are ignored.
    """
    token = str(settings.pop("token", None) or "")
    server = start_server(token, settings)
    address = Address.parse(server.url, server.token, settings.get("tls_cert"))
    return LocalClient(Driver(Transport(address, 60.0)), server.process)


def start_server(token: str, settings: dict[str, Any], retry_seconds: float = 0.0) -> StartedServer:
    """A server that ends with this process. One that does not start is tried again for `retry_seconds`."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("REPLAYBANK_")}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items() if value is not None]
    deadline = time.monotonic() + retry_seconds
    while True:
        server = subprocess.Popen(
            [*server_command(), f"--parent={os.getpid()}", "--port=0", *flags],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            env=environment | {"REPLAYBANK_TOKEN": token},
            start_new_session=True,  # A Ctrl-C at the terminal must leave it up for the writers' last rows.
        )
        assert server.stdout is not None
        try:
            with server.stdout:
                url, _, generated_token = server.stdout.readline().strip().partition(" ")
            if url:
                return StartedServer(server, url, generated_token or token)
        except BaseException:
            stop_server(server)
            raise
        if server.wait() == _BAD_FLAGS:
            raise InvalidRequest(
                f"the server does not take {' '.join(map(without_value, flags))}; it says why on stderr"
            )
        if time.monotonic() >= deadline:
            raise Unavailable(f"the server ended with status {server.returncode}; its message is on stderr")


def stop_server(server: subprocess.Popen[str]) -> None:
    server.send_signal(signal.SIGTERM)
    try:
        server.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
