"""Import of D4RL-style files and Minari datasets."""

import json
import sys

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import replaybank as rb
from checks import stored
from replaybank.datasets import source

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author, a link and more.


def flat(**changes):
    """Episodes 0-2 (terminal), 3-6 (time limit), 7 (time limit), 8 (both) and 9-11 (unfinished)."""
    n = np.arange(12)
    arrays = {
        "observations": np.stack([n, -n]).T.astype(np.float32),  # In Fortran order.
        "actions": n,
        "rewards": np.ones((12, 1)),
        "terminals": np.isin(n, [2, 8]).astype(np.float32),
        "timeouts": np.isin(n, [6, 7, 8]),
        "infos/qpos": (n * 10).astype(">i4"),
        "metadata/weights": np.zeros(12),
    }
    return {key: value for key, value in (arrays | changes).items() if value is not None}


@pytest.fixture(params=["npz", "hdf5"])
def save(request, tmp_path):
    def save(arrays):
        path = tmp_path / f"flat.{request.param}"
        if request.param == "npz":
            np.savez_compressed(path, **arrays)
        else:
            with h5py.File(path, "w") as file:
                file.update(arrays)
        return path

    return save


def steps_to_end(buffer):
    batch = buffer.sample(1000, n_step=20, gamma=1.0)
    return dict(zip(batch["action"].tolist(), batch["reward"].tolist(), strict=True))


@pytest.mark.parametrize("part_rows", [1, 2, 5, 100])
def test_next_observations_come_from_the_same_episode(client, save, monkeypatch, caplog, part_rows):
    monkeypatch.setattr(source, "_PART_ROWS", part_rows)
    buffer = client.import_dataset("flat", save(flat()))
    rows = buffer.at(slice(None))
    assert rows["action"].tolist() == [0, 1, 2, 3, 4, 5, 8, 9, 10]
    assert rows["next_obs"][:, 0].tolist() == [1, 2, 2, 4, 5, 6, 8, 10, 11]
    assert rows["action"][rows["terminated"]].tolist() == [2, 8]
    assert rows["action"][rows["truncated"]].tolist() == [5, 8, 10]
    assert np.array_equal(rows["infos"]["qpos"], rows["action"] * 10)
    assert steps_to_end(buffer) == {0: 3, 1: 2, 2: 1, 3: 3, 4: 2, 5: 1, 8: 1, 9: 2, 10: 1}
    assert "left out 3 of the 12 rows" in caplog.text and "metadata/weights" in caplog.text


@pytest.mark.parametrize("part_rows", [1, 100])
def test_a_jump_in_the_observations_ends_an_episode(client, save, monkeypatch, part_rows):
    monkeypatch.setattr(source, "_PART_ROWS", part_rows)
    following = np.roll(flat()["observations"], -1, axis=0)
    following[4] = 99
    buffer = client.import_dataset("flat", save(flat(next_observations=following, timeouts=None)))
    assert stored(buffer, "next_obs") == following.tolist()
    assert np.flatnonzero(stored(buffer, "truncated")).tolist() == [4]
    assert steps_to_end(buffer) == dict(enumerate([3, 2, 1, 2, 1, 4, 3, 2, 1, 3, 2, 1]))
    flagged = client.import_dataset("flagged", save(flat(next_observations=following)))
    assert np.flatnonzero(stored(flagged, "truncated")).tolist() == [6, 7, 8]
    assert steps_to_end(flagged) == dict(enumerate([3, 2, 1, 2, 1, 2, 1, 1, 1, 3, 2, 1]))


def test_nested_observations_and_windows_across_episodes(client, save):
    arrays = flat(observations=None) | {"observations/x": np.arange(12), "observations/y": np.ones((12, 2))}
    sequences = rb.Sequences(9, episodes="across")
    batch = client.import_dataset("flat", save(arrays), sequences=sequences, extras=False).sample(1)
    assert batch["next_obs"]["x"].tolist() == [[1, 2, 2, 4, 5, 6, 8, 10, 11]] and "infos" not in batch


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"timeouts": None}, "neither 'timeouts' nor 'next_observations'"),
        ({"terminals": None}, "needs terminals; it has .*actions"),
        ({"observations": np.zeros((13, 2))}, r"'observations' has shape \(13, 2\), but 'rewards' has 12"),
        ({"next_observations": np.zeros((12, 3))}, "differ in shape"),
        ({"terminals": np.full(12, 0.99)}, "'terminals' must hold one 0 or 1"),
        ({"reward": np.zeros(12)}, "'reward' would take the name"),
        ({"infos/z": np.zeros(12, complex)}, "infos.z.*complex"),
        ({"rewards": np.zeros(0)}, "no rows"),
    ],
)
def test_an_ambiguous_file_is_refused(client, save, changes, cause):
    with pytest.raises(rb.InvalidRequest, match=cause):
        client.import_dataset("flat", save(flat(**changes)))
    assert not client.buffers()


def test_a_truncated_file_is_refused(client, save):
    path = save(flat())
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(rb.InvalidRequest, match=r"cut short|truncated file"):
        client.import_dataset("flat", path)


def test_pickles_are_not_loaded(client, tmp_path):
    np.savez(tmp_path / "flat.npz", **flat(notes=np.array([{}] * 12)))
    with pytest.raises(rb.InvalidRequest, match="'notes' holds pickled objects"):
        client.import_dataset("flat", tmp_path / "flat.npz")
    assert len(client.import_dataset("flat", tmp_path / "flat.npz", extras=False)) == 9


def test_a_missing_extra_is_named(client, tmp_path, monkeypatch):
    h5py.File(tmp_path / "flat.h5", "w").close()
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(rb.InvalidRequest, match=r"replaybank\[datasets\]"):
        client.import_dataset("flat", tmp_path / "flat.h5")


@pytest.fixture
def minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def test_a_dataset_from_minaris_collector(client, minari_root):
    env = minari.DataCollector(gym.make("CartPole-v1", max_episode_steps=12))
    steps = []
    for seed in range(4):
        obs, _ = env.reset(seed=seed)
        while True:
            action = len(steps) % 2 * (seed % 2)
            next_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, reward, next_obs, terminated, truncated))
            obs = next_obs
            if terminated or truncated:
                break
    env.create_dataset("cartpole/test-v0")
    env.close()
    buffer = client.import_dataset("cartpole", "cartpole/test-v0")
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    expected = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
    np.testing.assert_equal(buffer.at(slice(None)).data, expected)
    assert buffer.info()["episodes"]["count"] == 4
    with pytest.raises(rb.NotFound, match="local Minari dataset"):
        client.import_dataset("other", "cartpole/test-v1")


@pytest.fixture
def nested(minari_root):
    def episode(n):
        steps = len(n) - 1
        return EpisodeBuffer(
            observations={"pair": (n, np.stack([n, n], 1).astype(np.float32)), "word": [f"w{i}" for i in n]},
            actions=n[:-1],
            rewards=[1.0] * steps,
            terminations=[False] * steps,
            truncations=[False] * steps,
            infos={"lives": n * 2},
        )

    pair = spaces.Tuple([spaces.Discrete(99), spaces.Box(0, 99, (2,))])
    minari.create_dataset_from_buffers(
        "nested-v0",
        [episode(np.arange(4)), episode(np.arange(10, 13))],
        observation_space=spaces.Dict(pair=pair, word=spaces.Text(5)),
        action_space=spaces.Discrete(99),
    )
    return minari_root / "nested-v0"


def test_minari_with_nested_spaces_and_unfinished_episodes(client, nested):
    buffer = client.import_dataset("nested", nested)
    rows = buffer.at(slice(None))
    assert type(rows["obs"]["pair"]) is tuple and rows["obs"]["pair"][0].tolist() == [0, 1, 2, 10, 11]
    assert rows["next_obs"]["word"] == ["w1", "w2", "w3", "w11", "w12"]
    assert (rows["infos.lives"].tolist(), rows["next_infos.lives"].tolist()) == ([0, 2, 4, 20, 22], [2, 4, 6, 22, 24])
    assert steps_to_end(buffer) == {0: 3, 1: 2, 2: 1, 10: 2, 11: 1}


def test_a_damaged_minari_dataset(client, nested):
    with h5py.File(nested / "data/main_data.hdf5", "a") as file:
        del file["episode_1/infos"]
    with pytest.raises(rb.InvalidRequest, match=r"episodes 0 and 1 has 'infos\.lives'"):
        client.import_dataset("nested", nested)
    metadata = json.loads((nested / "data/metadata.json").read_text())
    (nested / "data/metadata.json").write_text(json.dumps(metadata | {"total_episodes": 1}))
    with pytest.raises(rb.InvalidRequest, match=r"3 steps, but its metadata\.json says 5"):
        client.import_dataset("nested", nested)
    del metadata["action_space"]
    (nested / "data/metadata.json").write_text(json.dumps(metadata))
    with pytest.raises(rb.InvalidRequest, match="does not state the observation and action spaces"):
        client.import_dataset("nested", nested / "data/main_data.hdf5")
    assert not client.buffers()
