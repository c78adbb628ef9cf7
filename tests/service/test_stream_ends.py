"""Runs of steps that end without a flag."""

import asyncio

import numpy as np
import pytest

import replaybank as rb
from catalogs import OpenCatalog, append, chunk_of, create, sample
from checks import film, probabilities
from replaybank_server.service.buffers.ring_service import SILENT_SECONDS
from servers import eventually

FRAMES = film(60, (32, 32))
OBSERVATIONS = {
    "numbers": lambda x: {"obs": x[0], "next_obs": x[1]},
    "nested, with NaN": lambda x: {"obs": {"a": x[0], "b": np.nan}, "next_obs": {"a": x[1], "b": np.nan}},
    "frames": lambda x: {"obs": FRAMES[x[0]], "next_obs": FRAMES[x[1]]},
    "text": lambda x: {"obs": f"room {x[0]}", "next_obs": f"room {x[1]}"},
    "two dtypes": lambda x: {"obs": np.float32(x[0] / 7), "next_obs": x[1] / 7},
    "other names": lambda x: {"s": x[0], "s_next": x[1], "action": 0, "next_action": 1},
    "beside a network's state": lambda x: {"obs": x[0], "next_obs": x[1], "state": 0, "next_state": 1},
}


def step(n, observations=OBSERVATIONS["numbers"]):
    return {"n": n, "reward": 1.0, "terminated": False, **observations((n, n + 1))}


def returns(buffer):
    batch = buffer.sample(500, n_step=3, gamma=1)
    return dict(sorted(zip(batch["n"].tolist(), batch["reward"].tolist(), strict=True)))


def windows(buffer):
    batch = buffer.sample(500, timeout=0)
    return sorted({tuple(window[valid].tolist()) for window, valid in zip(batch["n"], batch.valid, strict=True)})


@pytest.mark.parametrize("observations", OBSERVATIONS)
@pytest.mark.parametrize("one_by_one", [False, True])
def test_a_stream_is_cut_where_its_observations_stop_chaining(circular, observations, one_by_one):
    buffer = circular()
    with buffer.writer() as writer:
        for n in (0, 1, 30, 50, 51):
            writer.add(step(n, OBSERVATIONS[observations]))
            if one_by_one:
                writer.flush()
    assert returns(buffer) == {0: 2, 1: 1, 30: 1, 50: 2, 51: 1}
    assert buffer.info()["counters"]["cuts"] == 2


@pytest.mark.parametrize("episodes", ["pad", "within", "across"])
def test_no_window_crosses_such_a_reset_in_any_of_many_environments(circular, episodes):
    buffer = circular(1000, sequences=rb.Sequences(2, episodes=episodes))
    with buffer.writer(num_envs=100, autoreset="same_step") as writer:
        for n in (0, 1, 50, 51):
            writer.add({name: [value] * 100 for name, value in step(n).items()})
    assert [window for window in windows(buffer) if len(window) == 2] == [(0, 1), (50, 51)]


def test_steps_that_chain_only_by_chance_are_left_alone(circular):
    buffer, n = circular(), np.arange(40)
    following = np.where(n == 20, 21, -n)  # The board as the other player sees it.
    buffer.append({"n": n, "obs": n, "next_obs": following, "reward": n * 0 + 1, "terminated": n < 0}, stream="a")
    assert buffer.info()["counters"]["cuts"] == 0 and set(returns(buffer).values()) == {1, 2, 3}


@pytest.mark.parametrize(("roles", "cuts"), [({"obs": None}, 0), ({"next": "after"}, 1)])
def test_the_roles_say_what_is_compared(circular, roles, cuts):
    buffer = circular(roles=roles)
    buffer.append({"obs": [0, 1, 50], "after" if cuts else "next_obs": [1, 2, 51]}, stream="a")
    assert buffer.info()["counters"]["cuts"] == cuts


def test_a_reset_right_after_a_crash_is_cut_and_logged(serve):
    server = serve()
    buffer = rb.connect(server.url).create("a", capacity=99, min_size=1)
    with buffer.writer() as writer:
        writer.add(step(0))
        writer.add(step(1))
        writer.flush()
        server.crash_and_restart()
        writer.add(step(50))
    assert returns(buffer) == {0: 2, 1: 1, 50: 1} and "roles={'obs': None}" in server.log.read_text()


def test_a_flagged_end_is_no_cut_and_cuts_outlive_a_restart(serve):
    server = serve()
    buffer = rb.connect(server.url).create("a", capacity=99, min_size=1)
    with buffer.writer() as writer:
        for n in (0, 1, 20, 21, 30):
            writer.add(step(n) | {"terminated": n == 1})
        writer.flush()
        server.stop()
        server.start()
        writer.add(step(50))
    assert returns(buffer) == {0: 2, 1: 1, 20: 2, 21: 1, 30: 1, 50: 1}
    assert (buffer.info()["counters"]["cuts"], buffer.info()["episodes"]["count"]) == (2, 1)


def refuse_a_step(writer):
    with pytest.raises(rb.InvalidRequest):
        writer.add({"unknown": 1})


ENDINGS = {
    "reset": lambda writer: writer.reset(),
    "cut": lambda writer: writer.cut(),
    "skip": lambda writer: writer.add({"n": [0], "terminated": [False]}, skip=True),
    "refusal": refuse_a_step,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("vector", [False, True])
def test_every_step_is_in_a_padded_window_however_its_run_ends(circular, ending, vector):
    buffer = circular(sequences=rb.Sequences(4, stride=4))
    writer = buffer.writer(num_envs=1, autoreset="same_step") if vector else buffer.writer()
    for episode in (range(6), range(6, 9), range(9, 15)):
        for n in episode:
            writer.add({"n": [n], "terminated": [False]} if vector else {"n": n, "terminated": False})
        ENDINGS[ending](writer)
    eventually(lambda: buffer.info()["drawable"] == 5)
    assert windows(buffer) == [(0, 1, 2, 3), (4, 5), (6, 7, 8), (9, 10, 11, 12), (13, 14)]


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_so_are_a_writer_s_last_steps_and_that_outlives_a_crash(serve, ending):
    server = serve()
    buffer = rb.connect(server.url).create("a", capacity=99, min_size=1, sequences=rb.Sequences(4, stride=4))
    writer = buffer.writer()
    for n in range(6):
        writer.add(step(n))
    writer.flush()
    assert windows(buffer) == [(0, 1, 2, 3)]
    if ending == "close":
        writer.close()
    del writer
    server.crash_and_restart()
    assert windows(buffer) == [(0, 1, 2, 3), (4, 5)]


def test_only_the_environments_that_were_reset_are_padded(circular):
    buffer = circular(sequences=rb.Sequences(4, stride=4))
    with buffer.writer(num_envs=2, autoreset="disabled") as writer:
        writer.add({"n": [0, 10], "terminated": [False, False]})
        writer.reset([True, False])
        writer.flush()
        assert windows(buffer) == [(0,)]


def test_a_window_before_a_cut_does_not_take_the_next_step_s_priority(prioritized):
    buffer = prioritized(sequences=rb.Sequences(2, stride=2, first_only=["n"]))
    with buffer.writer() as writer:
        writer.add(step(0))
        writer.reset()
        writer.add(step(1) | {"terminated": True}, priority=0.0)
    assert probabilities(buffer) == {0: 1}


def test_a_writer_whose_rows_are_stored_closes_without_its_server(serve):
    server = serve()
    writer = rb.connect(server.url).create("a", capacity=9, sequences=rb.Sequences(4)).writer()
    writer.add(step(0))
    writer.flush()
    server.kill()
    writer.close(timeout=5)
    with pytest.raises(rb.InvalidRequest, match="closed"):
        writer.add(step(1))


def test_a_silent_stream_s_windows_are_padded_and_grow_if_it_goes_on(tmp_path):
    async def add(service, n, version):
        chunk = chunk_of({"n": [n], "terminated": [False], "version": [version]})
        chunk.streams[:] = 4
        await append(service, chunk)

    async def window(service, min_version=None):
        batch = await sample(service, 1, min_version=min_version)
        return batch["n"][batch.valid].tolist()

    async def run(catalog):
        service = await create(catalog, {"capacity": 9, "sequences": {"length": 3, "stride": 3}})
        await add(service, 1, version=5)
        for _ in range(SILENT_SECONDS):
            service.tick()
        assert service.describe()["drawable"] == 0
        service.tick()
        assert await window(service, min_version=5) == [1]
        await add(service, 2, version=4)
        assert await window(service) == await window(service, min_version=4) == [1, 2]
        with pytest.raises(rb.Timeout, match="0 of 1 windows of version 5"):
            await window(service, min_version=5)

    with OpenCatalog(tmp_path) as catalog:
        asyncio.run(run(catalog))
    with OpenCatalog(tmp_path) as catalog:
        assert catalog.services["a"].describe()["drawable"] == 1
