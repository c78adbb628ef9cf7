"""`Record` on batches of environments that reset in their own ways."""

import logging
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

import replaybank as rb
from checks import stored
from replaybank.integrations.gymnasium import Record

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*")

PAIR = spaces.Box(0, 99, (2,))
SAME_STEP = AutoresetMode.SAME_STEP


class Simulator(gym.Env):
    """Observes (environment, age) in tensors that it reuses. Number 0 terminates at age 2; others time out at 3."""

    def __init__(self, num_envs=2, final_obs=False):
        self.num_envs, self.gives_final_obs, self.metadata = num_envs, final_obs, {}
        self.single_observation_space, self.single_action_space = spaces.Dict(policy=PAIR), PAIR
        self.observation_space = self.action_space = batch_space(PAIR, num_envs)
        self.state = torch.stack([torch.arange(num_envs), torch.zeros(num_envs)], 1)
        self.extras = {}

    def reset(self, *, seed=None, options=None):
        self.state[(options or {}).get("env_idx", slice(None)), 1] = 0
        return {"policy": self.state}, self.extras

    def advance(self):
        self.state[:, 1] += 1
        number, age = self.state.T.clone()
        self.extras.update(age=age, level=7)
        return {"policy": self.state}, age, (number == 0) & (age == 2), age == 3, self.extras

    def step(self, action):
        _, _, terminated, truncated, _ = result = self.advance()
        if self.gives_final_obs:
            self.extras["final_obs"] = {"policy": self.state.clone()}
        self.state[terminated | truncated, 1] = 0
        return result


class ResetByHand(Simulator):
    __module__ = "mani_skill.envs"

    def step(self, action):
        return self.advance()


class ResettingWrapper(gym.vector.VectorEnv):
    """Has no autoreset mode. A step that ends any episode has its whole info under `final_info`."""

    auto_reset = True

    def __init__(self):
        self.base, self.num_envs, self.metadata = ResetByHand(), 2, {}
        self.single_observation_space, self.single_action_space = self.base.single_observation_space, PAIR

    def reset(self, **arguments):
        return self.base.reset()

    def step(self, actions):
        obs, reward, terminated, truncated, info = self.base.step(actions)
        if (ended := terminated | truncated).any():
            info = {"final_observation": {"policy": obs["policy"].clone()}, "final_info": info, "_final_info": ended}
            obs, _ = self.base.reset(options={"env_idx": ended.nonzero()[:, 0]})
            info |= {"age": obs["policy"][:, 1], "_age": ended}
        return obs, reward, terminated, truncated, info


def play(env, actions, steps=6):
    env.reset(seed=0)
    for _ in range(steps):
        env.step(actions)
    env.close()


def ages(buffer, number):
    """(age, next age) of each stored step of one environment."""
    rows = buffer.at(slice(None))
    pairs = np.column_stack([rows["obs.policy"][:, 1], rows["next_obs.policy"][:, 1]])
    return pairs[rows["obs.policy"][:, 0] == number].tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Simulator(final_obs=True),
        lambda: gym.wrappers.OrderEnforcing(Simulator(final_obs=True)),
        ResettingWrapper,
    ],
)
def test_a_simulator_has_a_stream_for_each_environment(circular, make):
    buffer = circular()
    play(Record(make(), buffer, info_keys={"age": -1.0, "level": -1}), torch.zeros(2, 2))
    assert ages(buffer, 0) == [[0, 1], [1, 2]] * 3 and ages(buffer, 1) == [[0, 1], [1, 2], [2, 3]] * 2
    assert stored(buffer, "info.age") == stored(buffer, "reward") and set(stored(buffer, "info.level")) == {7}
    assert buffer.info()["episodes"]["count"] == 5


def test_without_a_final_observation_nothing_bootstraps_from_a_reset(circular, caplog):
    buffer = circular()
    with caplog.at_level(logging.WARNING):
        play(Record(Simulator(), buffer, info_keys=["age"]), torch.zeros(2, 2))
    assert ages(buffer, 0) == [[0, 1], [1, 1]] * 3 and ages(buffer, 1) == [[0, 1], [1, 2]] * 2
    assert caplog.text.count("final_obs'") == 1
    batch = buffer.sample(500, n_step=3, gamma=0.5)
    table = np.column_stack([batch["obs.policy"], batch["reward"], batch.discounts, batch["next_obs.policy"][:, 1]])
    expected = [[0, 0, 2, 0, 1], [0, 1, 2, 0, 1], [1, 0, 2, 0.25, 2], [1, 1, 2, 0.5, 2]]
    assert np.unique(table, axis=0).tolist() == expected


def test_a_simulator_that_is_reset_by_hand(circular):
    buffer = circular()
    with Record(ResetByHand(), buffer) as env:
        env.reset()
        for _ in range(6):
            _, _, terminated, truncated, _ = env.step(torch.zeros(env.num_envs, 2))
            env.reset(options={"env_idx": (terminated | truncated).nonzero()[:, 0]})
    assert ages(buffer, 1) == [[0, 1], [1, 2], [2, 3]] * 2 and buffer.info()["episodes"]["count"] == 5


@pytest.mark.parametrize("action", [torch.zeros(2), torch.zeros(1, 2)])
def test_a_simulator_of_one_environment(circular, action):
    buffer = circular()
    play(Record(Simulator(1, final_obs=True), buffer), action)
    assert ages(buffer, 0) == [[0, 1], [1, 2]] * 3 and stored(buffer, "action") == [[0, 0]] * 6


def test_a_batch_that_its_spaces_do_not_show_must_name_its_mode(circular):
    simulator, buffer = Simulator(3, final_obs=True), circular()
    simulator.observation_space = simulator.single_observation_space
    del simulator.single_observation_space
    with pytest.raises(rb.InvalidRequest, match="autoreset_mode"):
        play(Record(simulator, buffer), torch.zeros(3, 2))
    simulator.metadata["autoreset_mode"] = "same_step"
    play(Record(simulator, buffer), torch.zeros(3, 2))
    assert ages(buffer, 2) == [[0, 1], [1, 2], [2, 3]] * 2


class Counter(gym.Env):
    """Times out after three steps. `spawn` comes only with resets, and `cost` only with steps."""

    observation_space, action_space = spaces.Dict(policy=PAIR), spaces.Discrete(2)

    def __init__(self, number=0, reuses=False, period=99, cost=0):
        self.state, self.reuses, self.period, self.cost = np.array([number, 0], np.float32), reuses, period, cost

    def observe(self):
        self.state[1] = self.age % self.period
        return {"policy": self.state if self.reuses else self.state.copy()}

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.observe(), {"age": 0} | ({} if seed is not None else {"spawn": 5})

    def step(self, action):
        self.age += 1
        return self.observe(), 1.5, False, self.age == 3, {"age": self.age, "cost": self.cost}


def counters(vector=SyncVectorEnv, mode=SAME_STEP, costs=(0, 0), **options):
    makers = [lambda number=number: Counter(number, cost=costs[number], **options) for number in range(2)]
    return vector(makers, autoreset_mode=mode)


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("listed", [False, True])
def test_a_final_step_has_its_own_info_and_its_wrappers(circular, vector, listed):
    buffer, envs = circular(), RecordEpisodeStatistics(counters(vector))
    info_keys = {"episode": {"r": 0.0}, "age": -1, "spawn": -1}
    play(Record(DictInfoToList(envs) if listed else envs, buffer, info_keys=info_keys), np.zeros(2, int), 3)
    assert stored(buffer, "info.episode.r") == [0, 0, 0, 0, 4.5, 4.5]
    assert stored(buffer, "info.age") == [1, 1, 2, 2, 3, 3] and set(stored(buffer, "info.spawn")) == {-1}


@pytest.mark.parametrize("vector", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("mode", [SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize(("costs", "expected"), [((0, 0.5), [0, 0.5]), ((None, 2), [-1, 2]), ((2, None), [2, -1])])
def test_members_may_give_an_info_value_in_different_types(circular, vector, mode, costs, expected):
    buffer = circular()
    play(Record(counters(vector, mode, costs), buffer, info_keys={"cost": -1.0}), np.zeros(2, int), 3)
    assert stored(buffer, "info.cost") == expected * 3


def test_a_member_may_reuse_its_array(circular):
    buffer = circular()
    play(Record(counters(reuses=True), buffer), np.zeros(2, int))
    assert ages(buffer, 1) == [[0, 1], [1, 2], [2, 3]] * 2


def test_a_pickled_recorder_goes_on(circular):
    buffer, envs = circular(), counters(reuses=True)
    envs.env_fns = ()
    play(pickle.loads(pickle.dumps(Record(envs, buffer, info_keys={"cost": 0.0}))), np.zeros(2, int), 3)
    assert ages(buffer, 1) == [[0, 1], [1, 2], [2, 3]] and buffer.at([0])["info.cost"].dtype == np.float64


def test_a_final_observation_that_another_process_overwrote_is_refused(circular):
    buffer = circular()
    envs = Record(counters(AsyncVectorEnv, reuses=True), buffer)
    with pytest.raises(rb.InvalidRequest, match="return a copy"):
        play(envs, np.zeros(2, int))
    envs.close()
    assert ages(buffer, 1) == [[0, 1], [1, 2]]


class KeepsItsInfo(gym.Wrapper):
    def __init__(self):
        super().__init__(Counter())
        self.info = {}

    def reset(self, **arguments):
        self.info["age"] = 0
        return self.env.reset(**arguments)[0], self.info

    def step(self, action):
        self.info["age"] += 1
        return *self.env.step(action)[:4], self.info


def test_a_final_info_that_another_process_overwrote_is_refused(circular):
    buffer = circular()
    envs = Record(AsyncVectorEnv([KeepsItsInfo], autoreset_mode=SAME_STEP), buffer, info_keys=["age"])
    with pytest.raises(rb.InvalidRequest, match="return a copy"):
        play(envs, np.zeros(1, int))
    envs.close()
    assert stored(buffer, "info.age") == [1, 2]


def test_an_episode_may_end_where_the_next_begins(circular):
    buffer = circular()
    play(Record(counters(AsyncVectorEnv, period=3), buffer), np.zeros(2, int))
    assert ages(buffer, 1) == [[0, 1], [1, 2], [2, 0]] * 2


def test_a_final_observation_that_is_the_simulator_s_own_tensor_is_refused(circular):
    simulator = Simulator()
    simulator.extras["final_obs"] = {"policy": simulator.state}
    with pytest.raises(rb.InvalidRequest, match="return a copy"):
        play(Record(simulator, circular()), torch.zeros(2, 2))


@pytest.mark.parametrize("mode", [SAME_STEP, AutoresetMode.NEXT_STEP])
@pytest.mark.parametrize(
    "options", [{}, {"life_loss_info": True}, {"episodic_life": True}, {"max_num_frames_per_episode": 200}], ids=str
)
def test_atari_keeps_every_real_step_with_its_own_info(circular, mode, options):
    def breakout(mode):
        return AtariVectorEnv("breakout", 1, num_threads=1, noop_max=0, autoreset_mode=mode, **options)

    fire, expected, plain = np.ones(1, int), [], breakout(AutoresetMode.NEXT_STEP)
    obs, _ = plain.reset(seed=1)
    for _ in range(130):
        following, _, terminated, _, info = plain.step(fire)
        if info["episode_frame_number"][0] > 1:
            counts = [info[key][0] for key in ("lives", "frame_number", "episode_frame_number")]
            expected.append([obs.sum(), following.sum(), terminated[0], *counts])
        obs = following

    buffer = circular(200)
    play(Record(breakout(mode), buffer, info_keys=["lives", "frame_number", "episode_frame_number"]), fire, 130)
    rows = buffer.at(slice(len(expected)))
    sums = [rows[name].sum((1, 2, 3)) for name in ("obs", "next_obs")]
    assert np.column_stack([*sums, rows["terminated"], *rows["info"].values()]).tolist() == np.array(expected).tolist()
    assert buffer.info()["episodes"]["count"] == (rows["terminated"] | rows["truncated"]).sum() > 0


def test_atari_games_that_take_turns_are_refused(circular):
    with pytest.raises(rb.InvalidRequest, match="leave batch_size out"):
        Record(AtariVectorEnv("breakout", 2, batch_size=1, num_threads=1), circular())
