"""The files that the first release wrote still give every value back, also once today's server has added to them."""

import asyncio
import errno
import itertools
import os
import pickle
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, contents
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


def test_a_schema_in_a_saved_stable_baselines3_buffer_comes_back():
    assert pickle.loads((SAMPLES.parent / "field-1.pkl").read_bytes()) == {"obs": rb.Field((3,), "float16")}


@pytest.mark.parametrize("call", ["writev", "fsync", "unlink"])
def test_a_crash_or_a_full_disk_while_blocks_leave_the_log_loses_nothing(tmp_path, monkeypatch, call):
    def everything(path):
        with OpenCatalog(path) as catalog:
            assert not catalog.unreadable
            asyncio.run(catalog.save())
            return {name: contents(service) for name, service in catalog.services.items()}

    real, expected = getattr(os, call), everything(shutil.copytree(SAMPLES / "stopped", tmp_path / "whole"))
    for failing in itertools.count(1, 5):
        calls, path = itertools.count(1), shutil.copytree(SAMPLES / "stopped", tmp_path / str(failing))

        def fail(*arguments, calls=calls, failing=failing, path=path, **options):
            if next(calls) == failing:
                shutil.copytree(path, tmp_path / f"crash{failing}")
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail)
            with OpenCatalog(path) as catalog:
                assert not any("bug" in story or "damaged" in story for story in catalog.unreadable.values())
        if next(calls) <= failing:
            break
        for left in (path, tmp_path / f"crash{failing}"):
            everything(left)
            np.testing.assert_equal(everything(left), expected)
    assert failing > 1
