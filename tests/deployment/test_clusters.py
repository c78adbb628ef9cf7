"""Shards on Ray and across a cut network. Each scenario is this file, run in a namespace with the scenario's name."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

import replaybank as rb
from isolated import run_isolated
from servers import COMMAND, eventually

ROOT = Path(__file__).parents[2]


def all_rows(buffer):
    return sorted(n for shard in buffer.shards for n in shard.at(slice(None))["n"].tolist())


def ray_restarts_a_shard(directory):
    import ray

    from replaybank.integrations.ray import start_shards

    @ray.remote(num_cpus=0)
    def act(client, first):
        with client.buffer("a").writer() as writer:
            for n in range(first, first + 3000):
                writer.add({"n": n})
                time.sleep(0.001)

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=80 * 2**20)
    with start_shards(2) as client:
        with pytest.raises(rb.Unauthorized):
            rb.connect(client.url).buffers()
        buffer = client.create("a", capacity=20_000)
        actors = [act.remote(client, first) for first in (0, 3000)]
        eventually(lambda: all(map(len, buffer.shards)), 60)
        before = ray.get([shard.process_ids.remote() for shard in client.actors])
        os.kill(before[0][0], signal.SIGKILL)  # One shard's actor, and the other's server.
        os.kill(before[1][1], signal.SIGKILL)
        assert len(buffer.sample(8)) == 8
        ray.get(actors)
        assert all_rows(buffer) == list(range(6000))
        after = ray.get([shard.process_ids.remote() for shard in client.actors])
        assert not set(np.ravel(before)) & set(np.ravel(after))
    os.environ["TMPDIR"], tempfile.tempdir = directory, None
    start_shards(1).create("a", capacity=9).append({"n": [1]})
    assert len(list(Path(directory).glob("replaybank-*"))) == 1
    ray.shutdown()  # Without `close`.
    eventually(lambda: not list(Path(directory).glob("replaybank-*")))


def a_shard_is_cut_off(directory):
    def ip(*arguments, inside=()):
        subprocess.run([*inside, "ip", *map(str, arguments)], check=True)

    hosts, servers = [], []
    try:
        for shard in range(2):
            hosts.append(
                subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; exec sleep 200"], stdout=subprocess.PIPE)
            )
            hosts[-1].stdout.readline()
            inside = ["nsenter", "--net", f"--target={hosts[-1].pid}"]
            ip("link", "add", f"to{shard}", "type", "veth", "peer", "name", "eth0", "netns", hosts[-1].pid)
            for device, end, where in ((f"to{shard}", 1, ()), ("eth0", 2, inside)):
                ip("address", "add", f"10.99.{shard}.{end}/24", "dev", device, inside=where)
                ip("link", "set", device, "up", inside=where)
            flags = [f"--host=10.99.{shard}.2", "--token=secret", f"--data-dir={directory}/{shard}"]
            servers.append(subprocess.Popen([*inside, *COMMAND, "serve", *flags]))
        buffer = rb.connect("10.99.0.2,10.99.1.2", token="secret").create(
            "a", capacity=100, kind="prioritized", min_size=1
        )
        writers = [shard.writer() for shard in buffer.shards]
        for n in range(10):
            writers[n % 2].add({"n": n})
            writers[n % 2].flush()
        batches = buffer.batches(50)

        def chance():
            batch = next(batches)
            batch.update_priorities(np.ones(50))
            return round(1 / batch.probabilities.mean(), 6), set(batch["n"] % 2)

        assert chance() == (10, {0, 1})
        ip("link", "set", "eth0", "down", inside=inside)  # Packets vanish: nothing is refused or reset.
        for n in range(10, 20):
            writers[n % 2].add({"n": n})
        eventually(lambda: chance() == (10, {0}), 30)
        ip("link", "set", "eth0", "up", inside=inside)
        eventually(lambda: chance() == (20, {0, 1}), 60)
        assert all_rows(buffer) == list(range(20))
        batches.close()
    finally:
        for process in servers + hosts:
            process.kill()


@pytest.mark.parametrize("scenario", [ray_restarts_a_shard, a_shard_is_cut_off])
def test_no_acknowledged_row_is_lost(scenario, tmp_path):
    run_isolated(__file__, scenario.__name__, tmp_path)


def test_the_ray_example_learns_through_its_shards():
    assert "Solved" in run_isolated(ROOT / "examples/apex_ray.py", "--target", 1, "--updates", 250)


def test_the_kubernetes_objects_match_their_schemas_and_each_other():
    import kubernetes_validate

    secret, service, shards = objects = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
    for described in objects:
        kubernetes_validate.validate(described, kubernetes_validate.utils.latest_version(), strict=True)
    pod = shards["spec"]["template"]
    assert service["spec"]["selector"] == pod["metadata"]["labels"] == shards["spec"]["selector"]["matchLabels"]
    reference = pod["spec"]["containers"][0]["env"][0]["valueFrom"]["secretKeyRef"]
    assert reference["name"] == secret["metadata"]["name"] and secret["stringData"][reference["key"]] == ""


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
