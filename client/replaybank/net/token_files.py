"""Where a server that made its own token leaves it for the clients of its account."""

import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

TOKEN_FOLDER = "~/.local/state/replaybank"


def token_file(ip: str, port: int) -> Path:
    """Named by the exact address, because another account may listen on the same port of another one."""
    folder = os.path.expanduser(TOKEN_FOLDER)
    if folder == TOKEN_FOLDER:
        raise FileNotFoundError("this account has no home directory")
    return Path(folder, f"{socket.gethostname()}-{ip}-{port}.token")  # Machines may share a home directory.


def read_token(ip: str, port: int) -> str:
    """Empty if no server of this account has left one."""
    try:
        return token_file(ip, port).read_text().strip()
    except OSError:
        return ""


def write_token(ip: str, port: int, token: str) -> None:
    path = token_file(ip, port)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)  # Private from its first moment.
    with open(descriptor, "w") as file:
        file.write(token)
    os.replace(draft, path)


def remove_token(ip: str, port: int, token: str) -> None:
    """Unless the next server on that port has replaced it already."""
    if read_token(ip, port) == token:
        with suppress(OSError):
            token_file(ip, port).unlink()
