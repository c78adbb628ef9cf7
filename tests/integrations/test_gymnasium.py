from contextlib import suppress

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

import replaybank as rb
from checks import stored
from replaybank.integrations.gymnasium import Record, schema_of

INFO_KEYS = {"env": -1, "ended": False}


class Tagged(gym.Wrapper):
    """CartPole with a short time limit, a nested observation, and an info key that only last steps have."""

    def __init__(self, number):
        super().__init__(gym.make("CartPole-v1", max_episode_steps=14))
        self.number = number
        self.observation_space = spaces.Dict(state=self.env.observation_space, more=spaces.Tuple([spaces.Discrete(2)]))

    def reset(self, **options):
        return self.nested(self.env.reset(**options)[0]), {}

    def step(self, action):
        state, reward, terminated, truncated, _ = self.env.step(action)
        info = {"env": self.number} | ({"ended": np.True_} if terminated or truncated else {})
        return self.nested(state), reward, terminated, truncated, info

    def nested(self, state):
        return {"state": state, "more": (int(state[0] > 0),)}


def policy(obs):
    return (obs["state"][..., 0] * 1e4 % 3 > 1).astype(np.int64)


def play_alone(number, steps):
    env, rows = Tagged(number), []
    obs, _ = env.reset(seed=number)
    for _ in range(steps):
        following, reward, terminated, truncated, _ = env.step(policy(obs))
        rows.append(
            (*obs["state"], policy(obs), reward, *following["state"], *following["more"], terminated, truncated)
        )
        obs = env.reset()[0] if terminated or truncated else following
    return np.array(rows)


def recorded(buffer, number):
    batch = buffer.at(slice(None))
    assert np.array_equal(batch["info.ended"], batch["terminated"] | batch["truncated"])
    names = ("obs.state", "action", "reward", "next_obs.state", "next_obs.more.0", "terminated", "truncated")
    return np.column_stack([batch[name] for name in names])[batch["info.env"] == number]


@pytest.mark.parametrize("vector", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_vector_steps_equal_those_of_single_environments(circular, vector, mode):
    buffer = circular(1000)
    env = vector([lambda number=number: Tagged(number) for number in range(3)], copy=False, autoreset_mode=mode)
    env = Record(env, buffer, info_keys=INFO_KEYS)
    obs, _ = env.reset(seed=0)
    for _ in range(120):
        obs, _, terminated, truncated, _ = env.step(policy(obs))
        if mode is AutoresetMode.DISABLED and (terminated | truncated).any():
            obs, _ = env.reset(options={"reset_mask": terminated | truncated})
    env.close()
    for number in range(3):
        rows = recorded(buffer, number)
        assert len(rows) > 100 and np.array_equal(rows, play_alone(number, len(rows)))
    assert any(stored(buffer, "terminated")) and any(stored(buffer, "truncated"))
    assert buffer.info()["episodes"]["count"] == sum(stored(buffer, "info.ended"))


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_single_environment(circular, autoreset):
    buffer = circular(1000)
    with Record(gym.wrappers.Autoreset(Tagged(1)) if autoreset else Tagged(1), buffer, info_keys=INFO_KEYS) as env:
        obs, _ = env.reset(seed=1)
        for _ in range(100):
            obs, _, terminated, truncated, _ = env.step(policy(obs))
            if (terminated or truncated) and not autoreset:
                obs, _ = env.reset()
    assert np.array_equal(recorded(buffer, 1), play_alone(1, len(buffer)))


def test_a_reset_in_mid_episode_is_not_bridged(circular):
    buffer = circular(sequences=rb.Sequences(2, episodes="across"))
    env = Record(gym.make_vec("CartPole-v1", 2), buffer)
    for _ in range(2):
        env.reset()
        for _ in range(3):
            env.step(env.action_space.sample())
    env.close()
    batch = buffer.sample(8)
    assert buffer.info()["drawable"] == 8 and np.array_equal(batch["next_obs"][:, 0], batch["obs"][:, 1])


def test_a_missing_info_key_names_the_fix(circular):
    env = Record(Tagged(0), circular(), info_keys=["ended"])
    env.reset()
    with pytest.raises(rb.InvalidRequest, match="give a default"):
        env.step(0)


def test_schema_of_takes_every_sample(circular):
    inner = spaces.Dict(bits=spaces.MultiBinary([2, 3]), picks=spaces.MultiDiscrete([3, 4]))
    observation = spaces.Dict(inner=inner, pair=spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 255, (2,), np.uint8)]))
    buffer = circular(schema=schema_of(observation, spaces.Box(-1, 1, (2,))))
    obs = observation.sample()
    with buffer.writer() as writer:
        writer.add({"obs": obs, "action": [0, 1], "reward": 0, "next_obs": obs, "terminated": 0, "truncated": False})
    batch = buffer.at([0])
    assert batch["obs"] in gym.vector.utils.batch_space(observation, 1) and batch["action"].dtype == np.float32


@pytest.mark.parametrize("n_step", [1, 3, 20])
def test_n_step_agrees_with_stable_baselines(circular, n_step):
    from stable_baselines3.common.buffers import NStepReplayBuffer

    buffer = circular(1000)
    env = gym.make("CartPole-v1", max_episode_steps=16)
    env = Record(gym.wrappers.TransformReward(env, lambda reward: np.random.default_rng().random()), buffer)
    theirs = NStepReplayBuffer(1000, env.observation_space, env.action_space, "cpu", n_steps=n_step, gamma=0.9)
    obs, _ = env.reset(seed=0)
    for action in np.random.default_rng(0).integers(2, size=300):
        following, reward, terminated, truncated, _ = env.step(action)
        info = {"TimeLimit.truncated": truncated and not terminated}
        theirs.add(obs, following, np.array([action]), reward, terminated or truncated, [info])
        obs = env.reset()[0] if terminated or truncated else following
    env.close()
    ours = buffer.sample(3000, n_step=n_step, gamma=0.9)
    expected = theirs._get_samples(ours.ids - buffer.info()["first_id"])
    np.testing.assert_allclose(ours["reward"], expected.rewards[:, 0], rtol=1e-5)
    np.testing.assert_allclose(ours.discounts, (expected.discounts * (1 - expected.dones))[:, 0], rtol=1e-5)
    assert np.array_equal(ours["obs"], expected.observations)
    assert np.array_equal(ours["next_obs"], expected.next_observations)


def test_a_step_that_could_not_be_recorded_is_not_bridged(circular):
    buffer, infos = circular(sequences=rb.Sequences(2)), iter([{"n": 0}, {"n": 1}, {}, {"n": 3}, {"n": 4}])

    class Numbered(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], next(infos)

    with Record(Numbered(gym.make("CartPole-v1")), buffer, info_keys=["n"]) as env:
        env.reset(seed=0)
        for action in range(5):
            with suppress(rb.InvalidRequest):
                env.step(action % 2)
    assert sorted(buffer.sample(4)["info.n"].tolist()) == [[0, 1], [1, 0], [3, 4], [4, 0]]


def test_nested_info_keys(circular):
    buffer = circular(1000)
    envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("CartPole-v1", 2))
    envs = Record(envs, buffer, info_keys={"episode": {"l": 0}})
    envs.reset(seed=0)
    for _ in range(40):
        envs.step(np.zeros(2, int))
    envs.close()
    lengths = np.array(stored(buffer, "info.episode.l"))
    assert lengths[lengths > 0].mean() == buffer.info()["episodes"]["length"]["mean"]
