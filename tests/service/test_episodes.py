import numpy as np
import pytest

import replaybank as rb
from checks import probabilities, stored
from servers import run_command


def steps(n, reward=1.0, terminated=(), truncated=()):
    n = np.array(n)
    flags = {"terminated": np.isin(n, terminated), "truncated": np.isin(n, truncated)}
    return {"n": n, "reward": np.broadcast_to(reward, n.shape), "next_n": n + 1, **flags}


def step(n, **options):
    return {name: value[0] for name, value in steps([n], **options).items()}


def by_start(batch, values):
    return dict(sorted(zip(batch["n"].tolist(), values.tolist(), strict=True)))


def windows(buffer):
    batch = buffer.sample(2000, timeout=0)
    return sorted({tuple(window[valid].tolist()) for window, valid in zip(batch["n"], batch.valid, strict=True)})


@pytest.mark.parametrize(("flag", "discounts"), [("truncated", [0.25, 0.5]), ("terminated", [0, 0])])
def test_n_step_stops_at_an_episode_end(circular, flag, discounts):
    buffer = circular()
    buffer.append(steps([0, 1, 50], [1, 4, 100], **{flag: [1]}), stream="a")
    batch = buffer.sample(200, n_step=3, gamma=0.5)
    assert by_start(batch, batch["reward"]) == {0: 3, 1: 4, 50: 100}
    assert by_start(batch, batch.discounts) == {0: discounts[0], 1: discounts[1], 50: 0.5}
    assert by_start(batch, batch["next_n"]) == {0: 2, 1: 2, 50: 51}
    assert by_start(batch, batch[flag]) == {0: True, 1: True, 50: False}


def test_the_bootstrap_exponent_counts_real_steps(circular):
    buffer = circular()
    buffer.append(steps(range(4)), stream="a")
    batch = next(buffer.batches(200, n_step=3, gamma=0.5))
    assert list(by_start(batch, batch["reward"]).values()) == [1.75, 1.75, 1.5, 1]
    assert list(by_start(batch, batch.discounts).values()) == [0.125, 0.125, 0.25, 0.5]
    batch = buffer.sample(200, n_step=2, gamma=1)
    assert list(by_start(batch, batch["reward"]).values()) == [2, 2, 2, 1]


def test_one_step_discounts_need_no_stream(circular):
    buffer = circular()
    buffer.append(steps([0, 1], terminated=[1]))
    batch = buffer.sample(50, gamma=0.5)
    assert by_start(batch, batch.discounts) == {0: 0.5, 1: 0}
    assert buffer.sample(1).discounts is None


def test_roles_rename(circular):
    buffer = circular(roles={"reward": "rew", "terminated": "done", "next": ["after", "masks"]})
    rows = {"n": [0, 1], "rew": [1, 2], "done": [0.0, 1.0], "after": {"x": [1, 2]}, "masks": [5, 6], "next_k": [7, 8]}
    buffer.append(rows, stream="a")
    batch = buffer.sample(50, n_step=2, gamma=0.25)
    first = {name: by_start(batch, batch[name])[0] for name in ("rew", "done", "after.x", "masks", "next_k")}
    assert first == {"rew": 1.5, "done": 1, "after.x": 2, "masks": 6, "next_k": 7}


@pytest.mark.parametrize(
    ("without", "stream", "options", "fix"),
    [
        (None, "a", {}, "needs gamma"),
        (None, None, {"gamma": 0.9}, r"append\(stream=\)"),
        ("next_n", "a", {"gamma": 0.9}, "roles={'next'"),
        ("reward", "a", {"gamma": 0.9}, "roles={'reward'"),
        ("terminated", "a", {"gamma": 0.9}, "roles={'terminated'"),
        (None, "a", {"gamma": 1.5}, "gamma"),
    ],
)
def test_n_step_is_refused_with_the_fix(circular, without, stream, options, fix):
    buffer = circular(min_size=50)
    buffer.append({name: value for name, value in steps(range(4)).items() if name != without}, stream=stream)
    with pytest.raises(rb.InvalidRequest, match=fix):
        buffer.sample(1, n_step=3, **options)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"roles": {"reward": "typo"}}, "names 'typo'"),
        ({"roles": {"prize": "reward"}}, "roles.prize"),
        ({"sequences": rb.Sequences(2, first_only="typo")}, "names 'typo'"),
        ({"sequences": rb.Sequences(4, stride=2, episodes="within")}, "stride 1"),
        ({"sequences": rb.Sequences(2, stride=3)}, "above the length"),
        ({"sequences": rb.Sequences(101)}, "does not fit"),
        ({"sequences": rb.Sequences(2)}, "'terminated' field"),
    ],
)
def test_settings_that_cannot_work(circular, settings, complaint):
    with pytest.raises(rb.InvalidRequest, match=complaint):
        circular(**settings).append({"n": [1], "reward": [1]}, stream="a")


def test_a_sequence_buffer_needs_streams_and_takes_no_n_step(circular):
    buffer = circular(sequences=rb.Sequences(2))
    with pytest.raises(rb.InvalidRequest, match="needs a stream"):
        buffer.append(steps([0]))
    with pytest.raises(rb.InvalidRequest, match="neither n_step nor gamma"):
        buffer.sample(1, n_step=2, gamma=0.9)


def test_no_window_crosses_the_write_cursor(circular):
    buffer = circular(5, sequences=rb.Sequences(3), min_size=None)
    buffer.append(steps(range(7)), stream="a")
    assert windows(buffer) == [(2, 3, 4), (3, 4, 5), (4, 5, 6)]


def test_a_huge_priority_on_an_unfinished_window_draws_nothing(prioritized):
    buffer = prioritized(sequences=rb.Sequences(3))
    ids = buffer.append(steps(range(10)), stream="a")
    buffer.update_priorities(ids[-1:], [1e9])
    assert [window[0] for window in windows(buffer)] == list(range(8))


def test_writers_are_never_joined(circular):
    buffer = circular(sequences=rb.Sequences(2))
    with buffer.writer() as a, buffer.writer() as b:
        for n in range(3):
            for writer, first in ((a, 0), (b, 100)):
                writer.add(step(first + n))
                writer.flush()
    with buffer.writer() as successor:
        successor.add(step(200))
        successor.add(step(201))
    assert windows(buffer) == [(0, 1), (1, 2), (2,), (100, 101), (101, 102), (102,), (200, 201), (201,)]


def test_a_skipped_refused_or_reset_step_cuts_the_stream(circular):
    buffer = circular(sequences=rb.Sequences(2))
    with buffer.writer() as writer:
        for n in (0, 1, 2, 3, 4):
            writer.add(step(n), skip=n == 2)
        with pytest.raises(rb.InvalidRequest):
            writer.add(step(5) | {"n": 0.5})
        writer.add(step(6))
        writer.reset()
        writer.add(step(50))
        writer.add(step(51, terminated=[51]))
    assert windows(buffer) == [(0, 1), (1,), (3, 4), (4,), (6,), (50, 51), (51,)]
    assert buffer.info()["episodes"]["length"]["max"] == 2


def test_a_priority_goes_to_the_window_that_its_step_completes(prioritized):
    buffer = prioritized(sequences=rb.Sequences(3, stride=2, first_only=["n"]))
    with buffer.writer() as writer:
        for n, priority in enumerate([None, None, 2.0, None, 6.0, 1.0]):
            writer.add(step(n, terminated=[5]), priority=priority)
    assert probabilities(buffer) == {0: 2 / 9, 2: 6 / 9, 4: 1 / 9}
    batch = buffer.sample(9)
    last = batch["n"] == 4
    assert batch["next_n"][last].tolist() == [[5, 6, 0]] and batch.valid[last].tolist() == [[True, True, False]]
    assert (batch.step_ids[last] - batch.ids[last]).tolist()[0][:2] == [0, 1] and batch.step_ids[last, 2] == -1


@pytest.mark.parametrize("autoreset", ["next_step", "NextStep"])
def test_the_autoreset_filler_is_dropped(circular, autoreset):
    buffer = circular(sequences=rb.Sequences(2, episodes="across"))
    with buffer.writer(num_envs=2, autoreset=autoreset) as writer:
        for pair, following in zip(
            [(0, 10), (1, 11), (2, 12), (50, 13)], [(1, 11), (2, 12), (50, 13), (51, 14)], strict=True
        ):
            writer.add(steps(pair, terminated=[1]) | {"next_n": list(following)})
    assert sorted(zip(stored(buffer), stored(buffer, "next_n"), strict=True)) == [
        *((n, n + 1) for n in (0, 1, 10, 11, 12, 13, 50))
    ]
    assert windows(buffer) == [(0, 1), (1, 50), (10, 11), (11, 12), (12, 13)]


def test_a_vector_writer_must_be_told_the_autoreset_mode(circular):
    with pytest.raises(rb.InvalidRequest, match="autoreset_mode"):
        circular().writer(num_envs=2)
    with pytest.raises(rb.InvalidRequest, match="2 rows have shape"):
        circular().writer(num_envs=2, autoreset="same_step").add(steps(range(3)))


def test_streams_over_plain_http(client, http):
    http.put("/v1/buffers/a", json={"capacity": 9, "min_size": 1, "sequences": {"length": 2, "episodes": "across"}})
    http.post("/v1/buffers/a/append", json={"rows": {"n": [0, 10, 1, 12]}, "stream": list("abab"), "cut": [0, 0, 0, 1]})
    client.buffer("a").append({"n": [2]}, stream="a")
    reply = http.post("/v1/buffers/a/sample", json={"batch_size": 50}).json()
    assert {tuple(window) for window in reply["rows"]["n"]} == {(0, 1), (1, 2)}
    assert np.all(reply["valid"]) and np.shape(reply["step_ids"]) == (50, 2)


def test_statistics_cover_whole_episodes_even_when_evicted(client):
    buffer = client.create("a", capacity=5)
    rows = steps(range(7), [1, 2, 3, 4, 5, 6, 100], terminated=[3], truncated=[5])
    buffer.append(rows | {"action": np.outer(range(7), [1, -1])}, stream="a")
    episodes = buffer.info(["n"])["episodes"]
    assert (episodes["count"], episodes["steps"]) == (2, 4)
    assert episodes["return"] == {"mean": 10.5, "std": 0.5, "min": 10, "max": 11}
    assert episodes["length"] == {"mean": 3, "std": 1, "min": 2, "max": 4}
    assert [summary["mean"] for summary in episodes["fields"].values()] == [4.5, [3.5, -3.5], 3.5]
    page = run_command("info", "a", "--field", "n", "--url", client.url).stdout
    assert ["action[1]", "-3.5", "1.118", "-5", "-2"] in [line.split() for line in page.splitlines()]
    with pytest.raises(rb.InvalidRequest, match="'typo' is not among"):
        buffer.info(["typo"])


def test_statistics_forget_old_episodes(circular):
    buffer = circular(1000)
    buffer.append(steps(range(250), range(250), terminated=range(250)), stream="a")
    episodes = buffer.info()["episodes"]
    assert (episodes["count"], episodes["recent"], episodes["return"]["min"]) == (250, 100, 150)


@pytest.mark.parametrize("repeated", [False, True])
def test_a_refused_last_step_lets_no_filler_in(circular, repeated):
    buffer = circular()
    with buffer.writer(num_envs=2, autoreset="next_step") as writer:
        writer.add(steps([0, 10]))
        with pytest.raises(rb.InvalidRequest):
            writer.add(steps([1, 11], terminated=[1]) | {"n": [0.5, 0.5]})
        for pair in [[1, 11]] * repeated + [[2, 12], [50, 13]]:
            writer.add(steps(pair, terminated=[1]))
    assert sorted(stored(buffer)) == sorted([0, 10, 12, 13, 50] + [1, 11] * repeated)
