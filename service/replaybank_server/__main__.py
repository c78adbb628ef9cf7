import socket
import sys

from .config import parse_config

config = parse_config()
try:
    # Before the slow imports: a taken port is reported at once, and early callers queue instead of failing.
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    listener = socket.create_server((config.host, config.port), family=family, backlog=4096)
except OSError as error:
    sys.exit(f"replaybank: cannot listen on {config.host} port {config.port}: {error.strerror}")

try:
    from .server import serve

    serve(config, listener)
except KeyboardInterrupt:
    sys.exit(130)
