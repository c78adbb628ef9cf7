import multiprocessing
import os
import pickle
from pathlib import Path

import pytest

import replaybank as rb
from checks import stored
from servers import eventually, run_python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")


def act(client, buffer, writer, first):
    for n in range(first, first + 50):
        writer.add({"n": n})
        (buffer if n % 2 else client.buffer(buffer.name)).append({"n": [n + 50]})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_children_share_a_client(client, circular, method):
    buffer = circular(1000)
    buffer.append({"n": [400]})
    with buffer.writer() as writer:
        writer.add({"n": 401})
        writer.add({"n": 402})
        process = multiprocessing.get_context(method).Process
        children = [process(target=act, args=(client, buffer, writer, first)) for first in range(0, 400, 100)]
        for child in children:
            child.start()
        for child in children:
            child.join(60)
    assert sorted(stored(buffer)) == list(range(403))


def test_only_the_owner_stops_a_local_server():
    with rb.local(token="secret") as client:
        pickle.loads(pickle.dumps(client)).close()
        child = multiprocessing.get_context("fork").Process(target=client.close)
        child.start()
        child.join()
        assert client.buffers() == {}
    with pytest.raises(ProcessLookupError):
        os.kill(client.pid, 0)


def test_a_local_server_ends_with_its_parent(tmp_path):
    code = "import os, replaybank as rb; c = rb.local(); c.create('a', capacity=1); print(c.url, flush=True); "
    (tmp_path / "random.py").write_text("raise SystemExit('the working directory shadows the library')")
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONSAFEPATH": "1", "REPLAYBANK_HOST": "nowhere"}
    # The server shares the parent's stderr, so this returns only when both have ended.
    url = run_python(code + "os.kill(os.getpid(), 9)", env=environment, cwd=tmp_path).stdout
    with pytest.raises(rb.Unavailable):
        rb.connect(url or "-", timeout=0).buffers()
    assert url.startswith("http://127.0.0.1:")
    eventually(lambda: list(tmp_path.iterdir()) == [Path(tmp_path / "random.py")])


def test_the_client_imports_no_heavy_module():
    loaded = set(run_python("import sys, replaybank; print(*sys.modules)").stdout.split())
    assert "replaybank" in loaded
    assert not loaded & {"replaybank_server", "fastapi", "numba", "pydantic", "httpx", "torch", "gymnasium", "asyncio"}


def test_forked_writers_never_take_a_number_that_their_parent_had_left_over(circular):
    buffer = circular(1000)
    writers = [buffer.writer() for _ in range(40)]
    for left_over in writers[20:]:
        left_over.close()

    def add():
        for writer in writers[:20]:
            writer.add({"n": 0})

    children = [multiprocessing.get_context("fork").Process(target=add) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert len(buffer) == 60
