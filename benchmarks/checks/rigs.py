"""What the checks share."""

import asyncio
import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import replaybank as rb
from benchmarks.frames import frames_file
from benchmarks.trial import data
from replaybank.protocol import wire

Figures = Iterator[tuple[str, float, str]]

FORK = multiprocessing.get_context("fork")


def rate(call: Callable[[], object], seconds: float = 1.0) -> float:
    call()
    calls, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds:
        call()
        calls += 1
    return calls / elapsed


def rates_in_turn(*calls: Callable[[], object], seconds: float = 0.3, rounds: int = 7) -> list[float]:
    """Each call's median rate. They take turns, so that a drift of the machine hits all alike."""
    figures = [[rate(call, seconds) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*figures, strict=True)]


def learner(buffer: rb.Buffer, batch_size: int, **options: object) -> Callable[[], None]:
    batches = buffer.batches(batch_size, **options)

    def step() -> None:
        batch = next(batches)
        batch.weights(data.BETA)
        batch.update_priorities(data.new_priorities(batch_size))

    return step


def filled_with_states(client: rb.Client, name: str, rows: int, **settings: object) -> rb.Buffer:
    buffer = client.create(name, capacity=rows, **{"kind": "prioritized"} | settings)
    for _ in range(0, rows, 50_000):
        buffer.append(data.state_rows(min(rows, 50_000)), stream="actor")
    return buffer


def atari_steps(count: int) -> Iterator[data.Step]:
    """Real frames, each with its step's number in a corner, so that no pass over them repeats an earlier one."""
    frames = np.load(frames_file(["Pong", "MsPacman", "Seaquest"]))
    for first in range(0, count, len(frames) - 4):
        frames[:, 0, :4] = np.arange(first, first + len(frames), dtype=np.uint32)[:, None].view(np.uint8)
        for n in range(min(len(frames) - 4, count - first)):
            yield {"obs": frames[n : n + 4], "next_obs": frames[n + 1 : n + 5], "action": 1, "reward": 0.0}


def peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


@contextlib.contextmanager
def forked(function: Callable[..., object], *arguments: object) -> Iterator[multiprocessing.process.BaseProcess]:
    process = FORK.Process(target=function, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def probed(call: Callable[[], object]) -> Iterator[list[float]]:
    """Another process makes the call every few milliseconds. Afterwards the list has how long each took."""
    seconds, count = FORK.RawArray("d", 10**6), FORK.RawValue("q", 0)

    def probe() -> None:
        call()
        while count.value < len(seconds):
            started = time.perf_counter()
            call()
            seconds[count.value] = time.perf_counter() - started
            count.value += 1
            time.sleep(0.002)

    def wait_for_a_call() -> None:
        before = count.value
        while count.value == before and process.is_alive():
            time.sleep(0.001)

    waits: list[float] = []
    with forked(probe) as process:
        wait_for_a_call()
        yield waits
        wait_for_a_call()
    waits += seconds[: count.value]


def hold_connections(url: str, verb: str, message: object, count: int, *, repeat: bool) -> None:
    """Sends one request on each of `count` connections, and with `repeat` again after each reply, until killed."""
    body = b"".join(wire.encode(message))
    head = f"POST /v1/buffers/{verb} HTTP/1.1\r\nhost: localhost\r\ncontent-type: {wire.MEDIA_TYPE}\r\n"
    request = f"{head}content-length: {len(body)}\r\n\r\n".encode() + body

    class Actor(asyncio.Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:
            self.transport = transport
            transport.write(request)

        def data_received(self, reply: bytes) -> None:
            if repeat and reply.startswith(b"HTTP"):
                self.transport.write(request)

    async def run() -> None:
        for _ in range(count):
            await asyncio.get_running_loop().create_connection(Actor, "127.0.0.1", int(url.rpartition(":")[2]))
        await asyncio.sleep(900)

    asyncio.run(run())
