"""Our samples against those of Stable-Baselines3's own buffers, and its algorithms on top of ours."""

import base64
import copy
import json
import pickle
import zipfile

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize

import replaybank as rb
from replaybank.integrations.sb3 import PrioritizedDQN, ReplayBuffer

torch.set_num_threads(1)

VECTOR = spaces.Box(-1, 1, (3,))
NESTED = spaces.Dict({"image": spaces.Box(0, 255, (1, 36, 36), np.uint8), "mode": spaces.Discrete(9), "x": VECTOR})
SMALL = {"learning_starts": 10, "batch_size": 16, "buffer_size": 200, "seed": 0, "device": "cpu"}


class Noisy(gym.Env):
    """Random observations and rewards. Some episodes terminate, and the others meet the time limit."""

    def __init__(self, observation_space=VECTOR, action_space=VECTOR):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        reward, terminated = self.np_random.uniform(1, 2), self.np_random.random() < 0.15
        return self.observation_space.sample(), reward, terminated, self.steps == 5, {}


def noisy(observation_space=VECTOR, action_space=VECTOR, n_envs=1):
    return make_vec_env(lambda: Noisy(observation_space, action_space), n_envs, seed=0)


def model_on(client, algorithm, env, options=(), **replay):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    storage = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"url": client.url, **replay}}
    return algorithm(policy, env, policy_kwargs={"net_arch": [8]}, **storage, **SMALL | dict(options))


def table(samples):
    """The distinct rows in a fixed order, and each column's name, shape and dtype."""
    columns = samples._asdict()
    if samples.discounts is not None:  # The algorithms use only this product.
        columns["discounts"] = samples.discounts * (1 - samples.dones)
    for name in ("observations", "next_observations"):
        if isinstance(columns[name], dict):
            columns |= {f"{name}.{key}": value for key, value in sorted(columns.pop(name).items())}
    columns = {name: value for name, value in columns.items() if value is not None}
    rows = np.concatenate([value.reshape(len(value), -1)[:, :4].numpy() for value in columns.values()], axis=1)
    return np.unique(rows, axis=0), {name: (value.shape, value.dtype) for name, value in columns.items()}


@pytest.mark.parametrize(
    ("algorithm", "observation_space", "action_space", "n_envs", "normalize", "options"),
    [
        (SAC, VECTOR, VECTOR, 1, False, {}),
        (SAC, VECTOR, spaces.Box(-2, 2, (2,), np.float64), 3, True, {}),
        (SAC, VECTOR, VECTOR, 2, False, {"handle_timeout_termination": False}),
        (TD3, VECTOR, VECTOR, 3, False, {"n_steps": 3, "gamma": 0.9}),
        (TD3, VECTOR, VECTOR, 2, True, {"n_steps": 4, "gamma": 0.99}),
        (TD3, NESTED, VECTOR, 2, True, {}),
        (DQN, NESTED, spaces.Discrete(3), 3, False, {}),
        (DQN, spaces.Discrete(9), spaces.Discrete(3), 2, False, {}),
        (DQN, spaces.MultiBinary(4), spaces.Discrete(3), 1, False, {}),
    ],
)
def test_samples_equal_those_of_the_built_in_buffer(
    client, algorithm, observation_space, action_space, n_envs, normalize, options
):
    env = noisy(observation_space, action_space, n_envs)
    if normalize:  # The clip lies above every single reward, and below some sums.
        env = VecNormalize(env, norm_obs_keys=["x"] if observation_space is NESTED else None, clip_reward=2)
    model = model_on(client, algorithm, env, {"buffer_size": 31}, **options)
    ours = model.replay_buffer
    kind = buffers.NStepReplayBuffer if "n_steps" in options else buffers.ReplayBuffer
    kind = buffers.DictReplayBuffer if observation_space is NESTED else kind
    theirs, add = kind(31, observation_space, action_space, "cpu", n_envs, **options), ours.add
    ours.add = lambda *step: (add(*step), theirs.add(*step))
    model.learn(48)
    ours.close()

    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, True)
    # 2,000 draws miss one of 31 rows with a chance below 1e-26.
    normalizer = model.get_vec_normalize_env()
    (rows, layout), (expected, expected_layout) = (table(each.sample(2000, normalizer)) for each in (ours, theirs))
    assert layout == expected_layout and len(rows) == ours.size() * n_envs
    np.testing.assert_allclose(rows, expected, rtol=1e-5, atol=1e-6)


def test_without_prefetch_a_seed_repeats_a_run(client):
    def weights(seed):
        env = make_vec_env("Pendulum-v1", seed=0)
        model = model_on(client, SAC, env, prefetch=0, seed=seed, if_exists="replace").learn(30)
        return model.policy.parameters_to_vector().tolist()

    assert weights(1) == weights(1) != weights(2)


@pytest.mark.parametrize(("algorithm", "action_space"), [(SAC, VECTOR), (PrioritizedDQN, spaces.Discrete(2))])
def test_saved_files_hold_no_token_and_training_resumes(serve, monkeypatch, tmp_path, algorithm, action_space):
    token = "the-secret-of-this-test"
    server = serve("--token", token)
    monkeypatch.setenv("REPLAYBANK_TOKEN", token)
    client, env = rb.connect(server.url), noisy(VECTOR, action_space)
    model = model_on(client, algorithm, env, if_exists="replace").learn(20)
    model.save(tmp_path / "model.zip", include=["replay_buffer"])
    model.save(tmp_path / "plain.zip")
    model.save_replay_buffer(tmp_path / "buffer.pkl")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        text = archive.read("data")
    pickles = [base64.b64decode(item[":serialized:"]) for item in json.loads(text).values() if ":type:" in str(item)]
    saved = b"".join([text, *pickles, (tmp_path / "buffer.pkl").read_bytes()])
    assert server.url.encode() in saved and token.encode() not in saved

    loaded = algorithm.load(tmp_path / "plain.zip", env, device="cpu")
    assert len(client.buffer("sb3")) == 20  # Loading alone replaces nothing.
    loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    assert loaded.learn(12).replay_buffer.size() == 32
    loaded.replay_buffer.reset()
    assert loaded.replay_buffer.size() == 0

    model.replay_buffer.close()
    client.delete("sb3")
    with pytest.raises(rb.NotFound, match="'sb3' has no snapshot"):
        loaded.load_replay_buffer(tmp_path / "buffer.pkl")
    server.kill()
    assert action_space.contains(algorithm.load(tmp_path / "plain.zip").predict(VECTOR.sample())[0])


@pytest.mark.filterwarnings("error:.*n_steps")
@pytest.mark.parametrize("n_steps", [1, 3])
def test_the_prioritized_dqn_weights_its_loss_and_sends_td_errors(client, n_steps):
    options = {"learning_starts": 100, "learning_rate": 0, "gamma": 0.9, "n_steps": n_steps, "beta": 0.5}
    model = model_on(client, PrioritizedDQN, noisy(VECTOR, spaces.Discrete(3)), options, alpha=1, eps=0, seed=0)
    replay = model.learn(20).replay_buffer
    model.set_logger(Logger(None, []))
    model.train(gradient_steps=20, batch_size=64)
    replay.close()

    def td_errors(batch):
        with torch.no_grad():
            values = model.q_net(torch.from_numpy(batch["obs"])).numpy()[np.arange(len(batch)), batch["action"]]
            best = model.q_net_target(torch.from_numpy(batch["next_obs"])).numpy().max(1)
        return abs(batch["reward"] + batch.discounts * best - values)

    batch = replay.buffer.sample(500, n_step=n_steps, gamma=0.9)
    ratios = batch.probabilities / td_errors(batch)
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-4)

    batch = replay.draw(64)
    replay.draw = lambda batch_size: batch
    model._current_progress_remaining = 0.5
    model.train(gradient_steps=1, batch_size=64)
    errors = td_errors(batch)
    expected = np.mean(batch.weights(0.75) * np.where(errors < 1, errors**2 / 2, errors - 0.5))
    assert model.logger.name_to_value["train/loss"] == pytest.approx(expected, rel=1e-4)
    replay.close()


def test_a_new_run_does_not_inherit_rows_by_accident(client):
    model_on(client, SAC, noisy()).learn(5).replay_buffer.close()
    with pytest.raises(rb.Conflict, match="if_exists"):
        model_on(client, SAC, noisy()).learn(5)
    assert model_on(client, SAC, noisy(), if_exists="resume").learn(5).replay_buffer.size() == 10


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"token": "secret"}, "REPLAYBANK_TOKEN"),
        ({"client": None}, "saved with the model"),
        ({"url": "http://me:secret@127.0.0.1"}, "not a server's URL"),
        ({"n_steps": 3}, "gamma"),
        ({"n_step": 3}, "'n_step'"),
        ({"kind": "queue"}, "wait for itself"),
        ({"optimize_memory_usage": True}, "optimize_memory_usage"),
    ],
)
def test_bad_options_are_refused_before_anything_can_be_saved(options, cause):
    with pytest.raises(rb.InvalidRequest, match=cause):
        ReplayBuffer(10, VECTOR, VECTOR, **options)


class Endless(gym.Env):
    """The reward is the step's number since the reset, and so is the observation unless it is `fixed`."""

    observation_space = spaces.Box(0, 99, (1,))

    def __init__(self, action_space, fixed=None):
        self.action_space, self.fixed = action_space, fixed

    def reset(self, *, seed=None, options=None):
        self.age = 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        return self.observe(), self.age, False, False, {}

    def observe(self):
        return np.array([self.age if self.fixed is None else self.fixed], np.float32)


def returns_of(model):
    model.replay_buffer.close()
    return set(model.replay_buffer.buffer.sample(500, n_step=3, gamma=0.5)["reward"].tolist())


@pytest.mark.parametrize(
    ("algorithm", "fixed"), [(PrioritizedDQN, None), (PrioritizedDQN, 0), (DQN, None), (SAC, None), (TD3, None)]
)
@pytest.mark.parametrize(
    ("between", "expected"), [("reset", {2}), ("set_env", {2}), ("nothing", {2.75, 4.5, 5, 4})], ids=str
)
def test_returns_stop_where_learn_resets(client, algorithm, fixed, between, expected):
    def make():
        return make_vec_env(lambda: Endless(spaces.Discrete(2) if issubclass(algorithm, DQN) else VECTOR, fixed), 2)

    model = model_on(client, algorithm, make(), {"train_freq": 1}, n_steps=3, gamma=0.5).learn(4)
    if between == "set_env":
        model.set_env(make())
    assert returns_of(model.learn(4, reset_num_timesteps=between == "reset")) == expected


def test_nan_in_an_observation_is_no_reset(client):
    replay, obs = ReplayBuffer(10, VECTOR, VECTOR, url=client.url, n_steps=2, gamma=0.5), np.full((1, 3), np.nan)
    for _ in range(2):
        replay.add(obs, obs, np.zeros((1, 3)), np.ones(1), np.zeros(1), [{}])
    assert replay.sample(100).rewards.max() == 1.5
    replay.close()


@pytest.mark.parametrize(("first", "second", "capacity"), [(1, 3, 1000), (3, 1, 999), (3, 3, 999), (7, 3, 994)])
def test_a_run_resumes_with_any_number_of_environments(client, first, second, capacity):
    for n_envs in (first, second):
        options = {"buffer_size": 1000, "learning_starts": 100}
        model_on(client, SAC, noisy(n_envs=n_envs), options, if_exists="resume").learn(21).replay_buffer.close()
    assert (len(client.buffer("sb3")), client.buffer("sb3").info()["capacity"]) == (42, capacity)
    model_on(client, SAC, noisy(), {"buffer_size": 1200}, if_exists="resume").learn(1).replay_buffer.close()
    assert (len(client.buffer("sb3")), client.buffer("sb3").info()["capacity"]) == (43, 1200)


def test_loading_a_saved_buffer_goes_back_to_it(client, tmp_path):
    model = model_on(client, SAC, noisy()).learn(10)
    model.save_replay_buffer(tmp_path / "early.pkl")
    early = client.buffer("sb3").at(slice(None)).data
    model.learn(15, reset_num_timesteps=False).save_replay_buffer(tmp_path / "late.pkl")
    model.learn(5, reset_num_timesteps=False)
    assert pickle.loads((tmp_path / "early.pkl").read_bytes()).size() <= copy.deepcopy(model.replay_buffer).size() == 30
    assert len(client.snapshots("sb3")) == 2
    model.load_replay_buffer(tmp_path / "early.pkl")
    assert client.snapshots("sb3")["before-sb3-load"]["size"] == 30
    np.testing.assert_equal(client.buffer("sb3").at(slice(None)).data, early)
    assert model.learn(2, reset_num_timesteps=False).replay_buffer.size() == 12
    model_on(client, SAC, noisy(), if_exists="replace").learn(1).load_replay_buffer(tmp_path / "late.pkl")
    assert len(client.buffer("sb3")) == 25


def test_a_saved_buffer_loads_into_a_model_with_more_environments(client, tmp_path):
    model_on(client, SAC, noisy()).learn(3).save_replay_buffer(tmp_path / "buffer.pkl")
    model = model_on(client, SAC, noisy(n_envs=3))
    model.load_replay_buffer(tmp_path / "buffer.pkl")
    assert model.learn(6).replay_buffer.size() == 3


@pytest.mark.parametrize(("action_space", "action"), [(VECTOR, np.ones(3)), (spaces.Discrete(3), np.array(2))])
@pytest.mark.parametrize("bare", [False, True])
def test_a_single_environment_needs_no_axis(client, action_space, action, bare):
    replay = ReplayBuffer(10, VECTOR, action_space, url=client.url)
    obs, reward, done = (np.ones(3), 2.0, True) if bare else (np.ones((1, 3)), np.array([2.0]), np.array([True]))
    replay.add(obs, obs, action, reward, done, [{}])
    samples = replay.sample(1)
    assert samples.actions.tolist() == [action.reshape(-1).tolist()] and samples.observations.tolist() == [[1, 1, 1]]
    assert (samples.rewards.item(), samples.dones.item()) == (2, 1)
    with pytest.raises(rb.InvalidRequest, match="n_envs=1"):
        replay.add(obs, obs, np.ones(7), reward, done, [{}])
    replay.close()
