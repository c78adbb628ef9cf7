"""The second process of a trial: a server, or the writer at the far end of a queue."""

import contextlib
import multiprocessing
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.synchronize import Barrier

import numpy as np

from benchmarks.trial import data, meters

# Neither gRPC nor TensorFlow survives a fork.
_SPAWN = multiprocessing.get_context("spawn")


@contextlib.contextmanager
def background(function: Callable[..., None], *arguments: object) -> Iterator[int]:
    """Run `function` in a new process until the block ends. Gives the process id."""
    process = _SPAWN.Process(target=_fail_together, args=(os.getpid(), function, *arguments))
    process.start()
    try:
        assert process.pid is not None
        yield process.pid
    finally:
        process.kill()
        process.join()


def queue_rate(write: meters.Write, steps: Sequence[data.Step], read_batch: Callable[[], object]) -> float:
    """Rows per second read while another process writes `steps` over and over. `write` must be picklable."""
    both_ready = _SPAWN.Barrier(2)
    with background(_feed_queue, write, steps, both_ready):
        # The clock starts on an empty queue, with no warm-up: draining a backlog would measure only the reader.
        both_ready.wait()
        return data.STATE_BATCH * meters.cold_call_rate(read_batch)


def _feed_queue(write: meters.Write, steps: Sequence[data.Step], both_ready: Barrier) -> None:
    both_ready.wait()
    # Outlasts the reader, whose last batch would otherwise never fill.
    write(meters.Repeated(steps, 5 * meters.SECONDS))


def _fail_together(trial_pid: int, function: Callable[..., None], *arguments: object) -> None:
    try:
        function(*arguments)
    except Exception:
        # The trial would wait for this process until its timeout. The launcher reports the last line printed.
        traceback.print_exc()
        os.kill(trial_pid, signal.SIGKILL)


@contextlib.contextmanager
def bare_socket(size: int) -> Iterator[Callable[[], object]]:
    """A call that receives `size` bytes from another process over loopback, into memory that it reuses."""
    with socket.create_server(("127.0.0.1", 0)) as listener, background(_send_for_ever, listener, size):
        connection, target = socket.create_connection(listener.getsockname()), np.empty(size, np.uint8)
        yield lambda: connection.recv_into(target, size, socket.MSG_WAITALL)


def _send_for_ever(listener: socket.socket, size: int) -> None:
    connection, payload = listener.accept()[0], np.ones(size, np.uint8)
    with contextlib.suppress(ConnectionError):
        while True:
            connection.sendall(payload)
