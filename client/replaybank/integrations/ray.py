"""Shards as Ray actors. Ray places and restarts them; their logs bring the rows back."""

import os
import secrets
import shutil
import tempfile
import threading
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..calls.call import checked_count
from ..client import Client
from ..local import start_server, stop_server
from ..net.address import Address, checked_token
from ..net.driver import Driver
from ..net.transport import Transport
from ..process.leftovers import remove_after_this_process
from ..protocol.errors import InvalidRequest
from ..protocol.limits import MAX_SHARDS
from ..sharding.driver import driver_for


class _Shard:
    """Keeps one server process. If that ends, so does the actor, which Ray starts again with the same arguments."""

    def __init__(self, directory: Path, token: str, settings: dict[str, Any]) -> None:
        self._directory = directory
        self._stopping = False
        # The port is chosen on the first start and kept, because clients know the shard by its URL.
        port_file = directory / "port"
        port = int(port_file.read_text()) if port_file.exists() else 0
        place = {"host": ray.util.get_node_ip_address(), "port": port, "data_dir": directory}
        # The server of a killed actor takes a moment to let go of the port and the directory.
        started = start_server(token, settings | place, retry_seconds=30)
        self._server, self._url = started.process, started.url
        if not port:
            port_file.write_text(self._url.rpartition(":")[2])
        threading.Thread(target=self._end_with_the_server, daemon=True).start()

    def url(self) -> str:
        return self._url

    def process_ids(self) -> tuple[int, int]:
        return os.getpid(), self._server.pid

    def stop(self, remove: bool) -> None:
        self._stopping = True
        stop_server(self._server)
        if remove:
            shutil.rmtree(self._directory, ignore_errors=True)

    def _end_with_the_server(self) -> None:
        self._server.wait()
        if not self._stopping:
            os._exit(1)


class _Keeper:
    """Ends with the job, and a shard's temporary storage with it. The shard itself cannot tell that from a restart."""

    def __init__(self, directory: Path) -> None:
        remove_after_this_process(directory)

    def wait(self) -> None:
        pass


class RayClient(Client):
    """Owns its shards, which last until it is closed or the job ends. A copy passed to a task only uses them."""

    def __init__(self, driver: Driver, actors: list[Any], keepers: list[Any]) -> None:
        super().__init__(driver)
        self.actors = actors
        self._keepers = keepers
        _running.append(self)  # Ray ends an actor when the last handle on it goes.

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._driver,)

    def close(self) -> None:
        """Stops the shards, and removes their storage if it is temporary."""
        super().close()
        if self in _running:
            _running.remove(self)
            stops = [actor.stop.remote(bool(self._keepers)) for actor in self.actors]
            ray.wait(stops, num_returns=len(stops), timeout=30)
            for actor in (*self.actors, *self._keepers):
                ray.kill(actor)


_running: list[RayClient] = []


def start_shards(count: int, *, data_dir: str | None = None, num_cpus: float = 1, **settings: Any) -> RayClient:
    """Starts `count` shards, spread over the nodes that have CPUs, behind a random token unless one is given.

    Each stays on its node, where its log is: in `data_dir`, or else in a temporary directory. `settings` are the flags
    of `replaybank serve`, for each shard.
    """
    if checked_count(count, "count") > MAX_SHARDS:
        raise InvalidRequest(f"{count} shards are over the limit of {MAX_SHARDS}")
    if not ray.is_initialized():
        ray.init()
    token = checked_token(str(settings.pop("token", None) or "")) or secrets.token_hex(24)
    shard_class: Any = ray.remote(num_cpus=num_cpus, max_restarts=-1, max_task_retries=-1)(_Shard)
    keeper_class: Any = ray.remote(num_cpus=0)(_Keeper)
    actors, keepers = [], []
    for shard, node in enumerate(_place(count, num_cpus)):
        directory, place = _directory(data_dir, shard), NodeAffinitySchedulingStrategy(node, soft=False)
        actors.append(shard_class.options(scheduling_strategy=place).remote(directory, token, settings))
        if not data_dir:
            keepers.append(keeper_class.options(scheduling_strategy=place).remote(directory))
    ray.get([keeper.wait.remote() for keeper in keepers])
    urls = ray.get([actor.url.remote() for actor in actors])
    transports = [Transport(Address.parse(url, token, None), 60.0) for url in urls]
    return RayClient(driver_for(transports), actors, keepers)


def _directory(data_dir: str | None, shard: int) -> Path:
    if data_dir:
        return Path(data_dir, f"shard-{shard}")
    # Unrelated names, or another account that sees one shard's directory could make the next one's first.
    return Path(tempfile.gettempdir(), f"replaybank-{secrets.token_hex(8)}")


def _place(count: int, num_cpus: float) -> list[str]:
    """Node ids, in turn. By address, so that a later run finds each shard's `data_dir` on the same node."""
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in nodes}
    places = [node for turn in range(1, count + 1) for node in cpus if cpus[node] and cpus[node] >= turn * num_cpus]
    if len(places) < count:
        raise InvalidRequest(f"the cluster has CPUs for {len(places)} shards of num_cpus={num_cpus}, not {count}")
    return places[:count]
