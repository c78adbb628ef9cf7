"""The process: uvicorn, start-up, the one-second tick and shutdown."""

import gc
import logging
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import uvicorn

from replaybank.net.address import Address
from replaybank.net.token_files import token_file
from replaybank.protocol.errors import OutOfSpace
from replaybank.protocol.limits import format_size

from .api.app import App
from .api.http.connections import AccountProtocol, BoundedProtocol
from .config import Config
from .core.kernels import warm_up
from .persistence.files.directory import DataDirectory
from .service.catalog import Catalog

logger = logging.getLogger("replaybank")

_COMPILE_SECONDS = 1.2
_SWEEP_SECONDS = 5
_TICKS_PER_SECOND = 10  # uvicorn's.


class _Server(uvicorn.Server):
    def __init__(self, options: uvicorn.Config, config: Config, catalog: Catalog, storage: Path | None) -> None:
        super().__init__(options)
        self._settings = config
        self._catalog = catalog
        self.unsaved: list[Path] = []
        self._storage = storage  # None if it is temporary.

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        assert sockets
        config = self._settings
        ip, port = sockets[0].getsockname()[:2]
        url = Address(config.host, port, "", bool(config.tls_cert), None, "").url
        if config.parent:
            # This output is a pipe that only the parent reads.
            print(url, config.token if config.token_is_generated else "", flush=True)
            return
        memory = format_size(config.max_memory)
        greeting = f"replaybank is ready at {url} with {memory} of memory; its data is in {self._storage}"
        if config.token_is_generated:
            greeting += f"; this system cannot tell accounts apart, so callers need the token in {token_file(ip, port)}"
        print(greeting, flush=True)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SECOND == 0:
            self._catalog.tick()
        if counter % (_TICKS_PER_SECOND * _SWEEP_SECONDS) == 0:
            for connection in list(self.server_state.connections):
                if isinstance(connection, BoundedProtocol):
                    connection.drop_if_stalled(_SWEEP_SECONDS)
        orphaned = self._settings.parent is not None and os.getppid() != self._settings.parent
        return orphaned or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._catalog.dismiss_waiters()  # uvicorn lets requests finish first, and theirs never would.
        await super().shutdown(sockets)
        if self._storage:
            self.unsaved = await self._catalog.save()


def serve(config: Config, listener: socket.socket, data: DataDirectory) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.WARNING if config.parent else logging.INFO)
    with suppress(ValueError, OSError):  # Every actor holds a connection.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    warm_up(_COMPILE_SECONDS)
    catalog = Catalog(data, config.max_memory, config.max_body)
    options = uvicorn.Config(
        App(catalog, config.token, owner=os.geteuid(), token_is_generated=config.token_is_generated),
        loop="uvloop",
        http=BoundedProtocol if config.token else AccountProtocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        date_header=False,
        proxy_headers=False,
        backlog=4096,
        timeout_keep_alive=120,
        timeout_graceful_shutdown=2,
        ssl_certfile=config.tls_cert,
        ssl_keyfile=config.tls_key,
    )
    try:
        options.load()
    except OSError as error:
        sys.exit(f"replaybank: cannot use the certificate {config.tls_cert}: {error}")
    gc.freeze()  # Otherwise each full collection walks numba's and FastAPI's objects, for tens of milliseconds.
    # uvicorn raises the signal that stopped it once more, and a stop that was asked for is a clean one.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)
    server = _Server(options, config, catalog, None if data.disk.is_temporary else data.path)
    server.run([listener])
    if server.unsaved:
        raise OutOfSpace(
            f"the latest changes or priorities in {', '.join(map(str, server.unsaved))} could not be put on the disk"
        )
