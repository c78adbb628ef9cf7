import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from replaybank.protocol.errors import ReplayError

from .config import Config, default_data_dir, parse_config
from .persistence.directory import DataDirectory


def listen(config: Config) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family, backlog=4096)
    except OSError as error:
        sys.exit(f"replaybank: cannot listen on {config.host} port {config.port}: {error.strerror}")
    # Connections inherit this, so a caller whose machine vanished does not wait for ever.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 3)):
            listener.setsockopt(socket.IPPROTO_TCP, option, value)
    return listener


def run(config: Config, path: Path, *, temporary: bool) -> None:
    # The port and the directory come before the slow imports: a clash shows at once, and early callers queue.
    listener = None if config.salvage else listen(config)
    try:
        data = DataDirectory(path)
    except OSError as error:
        sys.exit(f"replaybank: cannot use the data directory {path}: {error.strerror}; pass another with --data-dir")
    if listener:
        from .server import serve

        serve(config, listener, data, temporary=temporary)
    else:
        from .persistence.salvage import salvage

        print(salvage(data, str(config.salvage), config.max_memory))


def main() -> None:
    config = parse_config()
    temporary = config.parent is not None and config.data_dir is None
    path = Path(tempfile.mkdtemp(prefix="replaybank-")) if temporary else config.data_dir or default_data_dir()
    try:
        run(config, path.absolute(), temporary=temporary)
    except ReplayError as error:
        sys.exit(f"replaybank: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        if temporary:
            shutil.rmtree(path, ignore_errors=True)
    sys.stdout.flush()
    os._exit(0)  # All is saved, and the interpreter's own shutdown is not safe beside a thread that still compiles.


main()
