import numpy as np
import pytest

import replaybank as rb


def team_steps():
    """Three steps of two agents. The first agent is done from step 1 on, the second at step 2."""
    n = np.arange(3)
    obs = {"policy": n[:, None, None] * 10 + np.arange(2)[:, None] + np.zeros(4), "critic": np.outer(n, [1, 1])}
    terminated = [[False, False], [True, False], [True, True]]
    return {"n": n, "obs": obs, "next_obs": obs, "reward": [[1, 10], [2, 20], [0, 40]], "terminated": terminated}


def test_rewards_and_flags_are_per_agent(circular):
    buffer = circular()
    for _ in range(2):
        buffer.append(team_steps(), stream="a")
    batch = buffer.sample(200, n_step=2, gamma=0.5)
    found = {n: (batch["reward"][i].tolist(), batch.discounts[i].tolist()) for i, n in enumerate(batch["n"])}
    assert found == {0: ([2, 20], [0, 0.25]), 1: ([2, 20], [0, 0.5]), 2: ([0, 40], [0, 0])}
    assert buffer.info()["episodes"]["return"]["mean"] == 73


@pytest.mark.parametrize("later", [np.nan, 8])
@pytest.mark.parametrize("flag_stays_set", [True, False])
@pytest.mark.parametrize("layout", ["stacked", "agents last", "by name"])
def test_a_return_stops_where_any_agent_ends(circular, later, flag_stays_set, layout):
    following = np.array([[11, 21], [-1, 22], [-1, 23]])
    rows = {
        "n": np.arange(3),
        "reward": [[1, 1], [later, 1], [later, 1]],
        "terminated": np.zeros((3, 2), bool),
        "truncated": [[True, False], [flag_stays_set, False], [flag_stays_set, False]],
        "next_obs": {"stacked": following, "agents last": following[:, None], "by name": {"a": following[:, 0]}}[
            layout
        ],
    }
    buffer = circular()
    buffer.append(rows, stream="a")
    batch = buffer.sample(50, n_step=3, gamma=0.5)
    first = batch["n"].tolist().index(0)
    following = batch["next_obs.a" if layout == "by name" else "next_obs"][first]
    assert (batch["reward"][first, 0], batch.discounts[first, 0], following.flat[0]) == (1, 0.5, 11)


def test_a_team_s_return_stops_where_a_member_ends(circular):
    buffer = circular()
    flags = [[False, False], [True, False], [True, False]]
    buffer.append({"n": [0, 1, 2], "reward": [1, 4, 100], "terminated": flags, "next_n": [1, 2, 3]}, stream="a")
    batch = buffer.sample(50, n_step=3, gamma=0.5)
    first = batch["n"].tolist().index(0)
    assert (batch["reward"][first], batch.discounts[first], batch["next_n"][first]) == (3, 0.25, 2)


@pytest.mark.parametrize("rows_at_once", [1, 5])
@pytest.mark.parametrize(
    ("episodes", "expected"), [("pad", {(0, 1), (1,), (2, 3, 4), (3, 4), (4,)}), ("within", {(2, 3, 4)})]
)
def test_no_window_runs_into_an_agent_s_next_episode(circular, rows_at_once, episodes, expected):
    """Which is also what a vector environment's steps look like in a writer without `num_envs`."""
    buffer = circular(sequences=rb.Sequences(3, episodes=episodes))
    flags = np.array([[0, 0], [1, 0], [0, 0], [0, 0], [1, 1]], bool)
    for n in np.arange(5).reshape(-1, rows_at_once):
        buffer.append({"n": n, "terminated": flags[n]}, stream="a")
    batch = buffer.sample(50)
    assert {tuple(window[valid]) for window, valid in zip(batch["n"], batch.valid, strict=True)} == expected


@pytest.mark.parametrize(
    ("reward", "terminated", "discounts"),
    [(1, [True, False], 0.5), (1, [True, True], 0), ([1, 1], False, [0.5, 0.5]), ([[1], [1]], [0, 1], [[0.5], [0]])],
)
def test_discounts_are_shaped_like_the_reward(circular, reward, terminated, discounts):
    buffer = circular()
    buffer.append({"reward": [reward], "terminated": [terminated]})
    assert buffer.sample(1, gamma=0.5).discounts.tolist() == [discounts]


def test_merging_batch_time_and_agent(circular):
    buffer = circular(sequences=rb.Sequences(4, stride=4, first_only=["n"]))
    buffer.append(team_steps(), stream="a")
    batch = buffer.sample(1)
    shared = ["obs.critic", "next_obs.critic"]
    flat = batch.merge_axes("batch", "time", "agent", shared=shared)
    assert flat["obs"]["policy"][:, 0].tolist() == [0, 1, 10, 11, 20, 21, 0, 0]
    assert flat["obs"]["critic"].tolist() == [[n, n] for n in (0, 0, 1, 1, 2, 2, 0, 0)]
    assert flat.valid.tolist() == [True, True, True, True, False, True, False, False]
    assert flat.weights(1).shape == flat["n"].shape == (8,)
    by_agent = batch.merge_axes("batch", "agent", shared=shared)
    assert by_agent["reward"].tolist() == [[1, 2, 0, 0], [10, 20, 40, 0]]
    assert by_agent["n"].shape == (2,) and by_agent.valid.shape == (2, 4) and by_agent["reward"].flags.c_contiguous
    assert batch.merge_axes("batch", "time")["obs.policy"].shape == (4, 2, 4)
    with pytest.raises(rb.InvalidRequest, match="original batch"):
        flat.update_priorities(np.ones(8))


def test_an_unclear_agent_axis_is_refused(circular):
    buffer = circular()
    buffer.append({"reward": [[1, 2]], "terminated": [False], "state": np.zeros((1, 5))})
    batch = buffer.sample(3, gamma=0.5)
    with pytest.raises(rb.InvalidRequest, match=r"'state' has 5.*shared="):
        batch.merge_axes("batch", "agent")
    assert batch.merge_axes("batch", "agent", shared="state").discounts.tolist() == [0.5] * 6


def test_a_pettingzoo_environment_round_trips(circular):
    from pettingzoo.classic import rps_v2

    env, buffer, played = rps_v2.parallel_env(max_cycles=5), circular(sequences=rb.Sequences(5, stride=5)), []
    agents = env.possible_agents

    def stacked(values):
        return np.stack([values[agent] for agent in agents])

    with buffer.writer() as writer:
        for seed in range(3):
            obs, _ = env.reset(seed=seed)
            while env.agents:
                actions = {agent: env.action_space(agent).sample() for agent in agents}
                next_obs, *outcome, _ = env.step(actions)
                step = {"obs": obs, "action": actions, "next_obs": next_obs}
                played.append(
                    step | dict(zip(("reward", "terminated", "truncated"), map(stacked, outcome), strict=True))
                )
                writer.add(played[-1])
                obs = next_obs
    batch = buffer.sample(3)
    starts = batch.ids - buffer.info()["first_id"]
    assert sorted(starts) == [0, 5, 10] and batch.valid.all()
    for window, start in enumerate(starts):
        for time, step in enumerate(played[start : start + 5]):
            assert np.array_equal(batch["reward"][window, time], step["reward"])
            for name in ("obs", "action", "next_obs"):
                assert {agent: batch[name][agent][window, time] for agent in agents} == step[name]
