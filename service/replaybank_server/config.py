"""The flags of `replaybank serve`, each also a REPLAYBANK_* variable."""

import argparse
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from replaybank.net.address import DEFAULT_PORT, checked_token
from replaybank.process.arguments import ArgumentParser
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.limits import parse_size

from .api.http.access import is_loopback

# The rest is for requests on their way, the log's page cache and the interpreter.
_MEMORY_SHARE = 0.75
_CGROUP_LIMITS = (("/sys/fs/cgroup", "memory.max"), ("/sys/fs/cgroup/memory", "memory.limit_in_bytes"))


@dataclass(frozen=True)
class Config:
    host: str
    port: int
    data_dir: Path | None
    token: str = field(repr=False)
    max_memory: int
    max_body: int
    tls_cert: Path | None
    tls_key: Path | None
    parent: int | None
    salvage: str | None
    token_is_generated: bool = False


def parse_config() -> Config:
    parser = ArgumentParser(
        prog="replaybank serve", description="Runs the server. Each flag is also a variable, like REPLAYBANK_MAX_BODY."
    )

    def flag(name: str, parse: Callable[[str], Any], default: str | None, summary: str) -> None:
        def convert(text: str) -> Any:
            try:
                return parse(text)
            except ValueError as error:
                raise argparse.ArgumentTypeError(str(error)) from None

        preset = os.environ.get(f"REPLAYBANK_{name.upper().replace('-', '_')}") or default
        if name == "port" and "://" in str(preset):  # Kubernetes sets this to a URL for a Service of our name.
            preset = default
        parser.add_argument(f"--{name}", type=convert, default=preset, help=summary + f" [{default}]" * bool(default))

    flag("host", _host, "127.0.0.1", "the address to listen on; any but loopback needs a token")
    flag("port", _port, str(DEFAULT_PORT), "the port; 0 takes a free one")
    flag("data-dir", _path, None, f"where buffers are kept [{default_data_dir()}]")
    flag("token", checked_token, "", "what callers must present [none: only this account gets in]")
    flag("max-memory", parse_size, None, "for all buffers together [3/4 of the container's or machine's memory]")
    flag("max-body", parse_size, "256MB", "the largest request")
    flag("tls-cert", _path, None, "a PEM certificate chain, to serve HTTPS")
    flag("tls-key", _path, None, "its private key, unless that is in the same file")
    parser.add_argument("--parent", type=int, help=argparse.SUPPRESS)  # rb.local's process, which we must not outlive.
    parser.add_argument("--salvage", help=argparse.SUPPRESS)  # From `replaybank salvage`.
    flags = parser.parse_args()
    if not flags.token and not is_loopback(flags.host) and not flags.salvage:
        parser.error(f"other machines can reach {flags.host!r}, so it needs a token: set REPLAYBANK_TOKEN")
    if flags.tls_key and not flags.tls_cert:
        parser.error("--tls-key needs --tls-cert")
    if flags.max_memory is None:
        flags.max_memory = int(available_memory() * _MEMORY_SHARE)
    return Config(**vars(flags))


def default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")) / "replaybank"


def _host(text: str) -> str:
    if not re.fullmatch(r"[\w.:%-]*", text):  # Not quoted, because a URL may hold a token.
        raise InvalidRequest("give only a name or an IP address, like 127.0.0.1")
    return text


def _port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise InvalidRequest("give a number from 0 to 65535")
    return int(text)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def available_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or the least limit on our control group and those above it."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for mount, name in _CGROUP_LIMITS:
                for level in (group, *group.parents):
                    with suppress(OSError, ValueError):  # No such file, or "max".
                        limits.append(int((root / mount.lstrip("/") / level / name).read_text()))
    return min(limits)
