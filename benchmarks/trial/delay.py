"""A loopback relay that holds every reply back by a millisecond, without limiting how many are on their way."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Iterator

from benchmarks.trial import processes

_SECONDS = 0.001


@contextlib.contextmanager
def delayed(port: int, own_port: int = 0) -> Iterator[int]:
    """Gives the port to use in place of `port`."""
    with socket.create_server(("127.0.0.1", own_port)) as listener, processes.background(_relay, listener, port):
        yield listener.getsockname()[1]


def _relay(listener: socket.socket, port: int) -> None:
    while True:
        caller = listener.accept()[0]
        try:
            server = socket.create_connection(("127.0.0.1", port))
        except ConnectionRefusedError:  # It is still starting.
            caller.close()
            continue
        for end in (caller, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        held: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
        for job, arguments in ((_forward, (caller, server)), (_hold, (server, held)), (_release, (held, caller))):
            threading.Thread(target=job, args=arguments, daemon=True).start()


def _forward(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**20):
            target.sendall(data)


def _hold(source: socket.socket, held: "queue.SimpleQueue[tuple[float, bytes]]") -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**20):
            held.put((time.perf_counter() + _SECONDS, data))


def _release(held: "queue.SimpleQueue[tuple[float, bytes]]", target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            due, data = held.get()
            time.sleep(max(due - time.perf_counter(), 0))
            target.sendall(data)
