"""The listening socket, which opens only once it is settled how callers will be told apart."""

import secrets
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from replaybank.net.token_files import remove_token, write_token

from .api.http.accounts import can_name_callers
from .config import Config


@contextmanager
def listening(config: Config) -> Iterator[tuple[socket.socket, Config]]:
    """The socket, and `config` with a generated token if nothing else would keep other accounts out."""
    with ExitStack() as cleanup:
        try:
            listener = cleanup.enter_context(_bound_socket(config))
            ip, port = listener.getsockname()[:2]
            if not config.token and not can_name_callers(listener.family, ip):
                # New at each start, so that whoever takes the port in between learns nothing of use.
                config = replace(config, token=secrets.token_hex(24), token_is_generated=True)
                _leave_token_for_clients(config, ip, port)
                cleanup.callback(remove_token, ip, port, config.token)
            listener.listen(4096)  # Last, because a client reads the token as soon as it is connected.
        except OSError as error:
            sys.exit(
                f"replaybank: cannot listen on {config.host} port {config.port}: {error.strerror}; "
                "choose another --port or --host"
            )
        yield listener, config


def _bound_socket(config: Config) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in config.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if listener.family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    # Connections inherit this, so a caller whose machine vanished does not wait for ever.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if hasattr(socket, "TCP_KEEPIDLE"):
        for option, value in ((socket.TCP_KEEPIDLE, 30), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 3)):
            listener.setsockopt(socket.IPPROTO_TCP, option, value)
    listener.bind((config.host, config.port))
    return listener


def _leave_token_for_clients(config: Config, ip: str, port: int) -> None:
    try:
        write_token(ip, port, config.token)
    except OSError as error:
        if config.parent is None:  # A parent is told the token, and needs no file.
            sys.exit(
                "replaybank: this system cannot tell accounts apart, so the server needs a token, "
                f"and cannot save one of its own ({error}): set REPLAYBANK_TOKEN"
            )
