"""The files that the first release wrote still give every value back, also once today's server has added to them."""

import resource
import shutil
from pathlib import Path

import pytest

import replaybank as rb
from servers import Server
from stored import fields

SAMPLES = Path(__file__).parents[1] / "stored" / "fields-1"


@pytest.fixture(params=["stopped", "killed"])
def server(request, tmp_path):
    server = Server(shutil.copytree(SAMPLES / request.param, tmp_path / "data")).start()
    yield server
    server.kill()


def test_every_field_and_every_reader_s_batch_comes_back(server):
    with rb.connect(server.url) as client:
        fields.check(client)
        fields.check_giving_back(client)


def test_they_outlive_an_append_a_kill_and_a_clean_stop(server):
    with rb.connect(server.url) as client:
        fields.append_one_more(client)
        server.crash_and_restart()
        fields.check(client, more=1)
        server.stop()
        server.start()
        fields.check(client, more=1)
        fields.check_giving_back(client, more=1)


def test_a_full_disk_and_a_crash_at_the_first_change_lose_nothing(server):
    """That change begins a segment in today's format."""
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    with rb.connect(server.url) as client:
        for name, (_, count) in fields.BUFFERS.items():
            with pytest.raises(rb.OutOfSpace):
                fields.append(client, name, [count])
        server.kill()
        for folder in (server.data_dir / "buffers").iterdir():
            last = max(folder.glob("*.log"))
            last.with_name(f"{int(last.stem) + 1:010}.new").write_bytes(last.read_bytes()[:100])
        server.start()
        fields.check(client)
        fields.append_one_more(client)
        fields.check(client, more=1)


def test_the_export_comes_back(client):
    fields.check_wide(client.import_dataset("wide", SAMPLES / "wide.npz"))
