import asyncio
import collections
import dataclasses
import shutil
import types

import httpx
import numpy as np
import pytest

import replaybank as rb
from servers import run_python


def test_versions_rise_and_an_unchanged_fetch_is_tiny(proxy):
    client = rb.connect(proxy.url)
    assert client.fetch("rising") is None
    proxy.drop_replies(1)
    assert [client.publish("rising", {"w": np.full(100_000, n)}) for n in (1, 2)] == [1, 2]
    version, tree = client.fetch("rising", newer_than=1)
    assert version == 2 and np.all(tree["w"] == 2) and tree["w"].flags.writeable
    received = []
    proxy.on_reply = lambda data: received.append(len(data))
    assert client.fetch("rising", newer_than=2) is None and sum(received) < 200


def test_a_tree_keeps_its_form(client):
    tree = {
        "layers": [np.eye(2, dtype=">f4").T, (np.float16(1), None)],
        np.int64(3): {"$": "x", (1, 2): 0.5},
        "name": "net",
        "e": {},
    }
    client.publish("form", tree)
    fetched = client.fetch("form")[1]
    np.testing.assert_equal(fetched, tree)
    assert type(fetched["layers"]) is list and type(fetched["layers"][1]) is tuple
    with pytest.raises(rb.InvalidRequest, match=r"parameter 'a\.0'"):
        client.publish("form", {"a": [object()]})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_state_dict_works_as_it_is(client, dtype):
    import torch

    dtype = getattr(torch, dtype)
    source, target = (torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to(dtype) for _ in range(2))
    client.publish("net", source.state_dict())
    fetched = client.fetch("net")[1]
    target.load_state_dict(fetched)
    torch.testing.assert_close(fetched, dict(source.state_dict()), rtol=0, atol=0)
    assert torch.equal(target[0].weight, source[0].weight)


def test_an_actor_without_torch_gets_arrays(client):
    import torch

    client.publish("half", {"w": torch.tensor([1.5, -3.0], dtype=torch.bfloat16, requires_grad=True)})
    code = "import sys; sys.modules['torch'] = None; import replaybank as rb; "
    code += "print(rb.connect(sys.argv[1]).fetch('half')[1])"
    assert run_python(code, client.url).stdout == "{'w': array([ 1.5, -3. ], dtype=float32)}\n"


def test_other_containers_come_back_as_dicts(client):
    @dataclasses.dataclass
    class Policy:
        weights: np.ndarray
        options: types.SimpleNamespace

    client.publish("containers", Policy(np.eye(2), types.SimpleNamespace(steps=collections.deque([1, 2]))))
    np.testing.assert_equal(client.fetch("containers")[1], {"weights": np.eye(2), "options": {"steps": [1, 2]}})


def test_over_plain_http(client, http):
    tree = {"w": {"dtype": "float32", "shape": [2], "data": [1, 2]}, "step": 5}
    assert http.put("/v1/parameters/plain", json={"tree": tree}).json() == {"version": 1}
    assert client.fetch("plain")[1]["w"].dtype == np.float32
    assert http.get("/v1/parameters/plain").json() == {"version": 1, "tree": {"w": [1, 2], "step": 5}}
    assert http.get("/v1/parameters/plain?newer_than=1").json() == {"version": 1}


def test_what_could_not_be_read_back_is_not_accepted(http):
    body = b'{"tree": [' + b"0," * 2**22 + b"0]}"
    assert (
        http.put("/v1/parameters/long", content=body, headers={"content-type": "application/json"}).status_code == 400
    )


def wipe(server):
    server.kill()
    shutil.rmtree(server.data_dir)
    server.start()


@pytest.mark.parametrize("learner_restarts", [False, True])
@pytest.mark.parametrize("versions", [1, 5])
@pytest.mark.parametrize("shards", [1, 2])
def test_actors_get_the_new_policy_from_a_server_that_lost_its_data(serve, learner_restarts, versions, shards):
    servers = [serve() for _ in range(shards)]
    learner, *actors = (rb.connect([server.url for server in servers]) for _ in range(3))
    for _ in range(versions):
        learner.publish("policy", "old")
    assert [actor.fetch("policy") for actor in actors] == [(versions, "old")] * 2
    for server in servers:
        wipe(server)
    assert actors[0].fetch("policy", newer_than=versions) is None
    learner = rb.connect(learner.url) if learner_restarts else learner
    learner.publish("policy", "new")
    assert [actor.fetch("policy", newer_than=versions) for actor in actors] == [(versions + 1, "new")] * 2
    assert actors[0].fetch("policy", newer_than=versions + 1) is None
    assert learner.publish("policy", "newer") == versions + 2


def test_so_does_an_asyncio_actor_and_a_wish_for_a_far_version_changes_nothing(serve):
    server = serve()

    async def main():
        async with rb.connect_async(server.url) as actor:
            rb.connect(server.url).publish("policy", "old")
            assert await actor.fetch("policy", newer_than=9) is None
            assert await actor.fetch("policy") == (1, "old")
            wipe(server)
            httpx.put(f"{server.url}/v1/parameters/policy", json={"tree": "new"}, trust_env=False)
            assert await actor.fetch("policy", newer_than=1) == (2, "new")

    asyncio.run(main())


def test_two_trees_that_raced_to_one_version_on_shards_are_not_taken_for_a_loss(serve):
    urls = [serve().url for _ in range(2)]
    for url in urls:
        rb.connect(url).publish("policy", url)
    actor = rb.connect(urls)
    assert {actor.fetch("policy")[0] for _ in range(20)} == {1}
    assert actor.fetch("policy", newer_than=1) is None
