import importlib.metadata
import itertools
import os
from pathlib import Path

import pytest

# numba's cache does not tell checked kernels from unchecked ones, so the tests keep their own, for each version.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
_kernel_cache = Path(__file__).parents[1] / ".pytest_cache" / f"numba-{importlib.metadata.version('numba')}"
os.environ["NUMBA_CACHE_DIR"] = str(_kernel_cache)
for variable in [name for name in os.environ if name.startswith("REPLAYBANK_")]:
    del os.environ[variable]

pytest.register_assert_rewrite("model")

import httpx  # noqa: E402

import replaybank as rb  # noqa: E402
from proxy import Proxy  # noqa: E402
from servers import Server  # noqa: E402

_names = (f"buffer{number}" for number in itertools.count())


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Once, or every short-lived server would start on it again."""
    from replaybank_server import server

    server.warm_up(float("inf"))


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    """With a data directory, so that it keeps a log."""
    with rb.local(max_memory="4GB", data_dir=tmp_path_factory.mktemp("shared")) as client:
        yield client


@pytest.fixture
def client(shared_server):
    with rb.connect(shared_server.url, timeout=10) as client:
        yield client
        for name in client.buffers():
            client.delete(name)


@pytest.fixture
def http(client):
    with httpx.Client(base_url=client.url, trust_env=False, timeout=30) as http:
        yield http


@pytest.fixture
def circular(client):
    def create(capacity=100, **settings):
        return client.create(next(_names), capacity=capacity, **{"min_size": 1} | settings)

    return create


@pytest.fixture
def prioritized(circular):
    """With alpha 1 and eps 0 a row's mass is its priority."""
    return lambda capacity=100, **settings: circular(capacity, kind="prioritized", **{"alpha": 1, "eps": 0} | settings)


@pytest.fixture
def serve(tmp_path):
    """Starts `replaybank serve` processes of the test's own."""
    servers = []

    def start(*flags, **options):
        servers.append(Server(tmp_path / f"data{len(servers)}", *flags, **options))
        return servers[-1].start()

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def proxy(client):
    with Proxy(client.url) as proxy:
        yield proxy
