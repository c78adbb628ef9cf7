"""`Record` on spaces without a fixed shape, and on info values whose type changes."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import replaybank as rb
from checks import stored
from replaybank.integrations.gymnasium import Record, schema_of

PAIR, DIGIT = spaces.Box(0, 9, (2,)), spaces.Discrete(10)
ONE, TWO = np.ones((1, 2), np.float32), np.full((2, 2), 2, np.float32)


class Mission(gym.Space):
    def __init__(self):
        super().__init__(dtype=str)

    def __eq__(self, other):
        return isinstance(other, Mission)


class Scripted(gym.Env):
    """Episodes of one step, from the first observation to the last."""

    def __init__(self, space=DIGIT, first=0, last=1, infos=()):
        self.observation_space = self.action_space = space
        self.first, self.last, self.infos = first, last, iter(infos)

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        return self.last, 0, True, False, next(self.infos, {})


def plain(rows, index):
    if isinstance(rows, dict):
        return {key: plain(part, index) for key, part in rows.items()}
    if isinstance(rows, tuple):
        return tuple(plain(part, index) for part in rows)
    return rows[index] if isinstance(rows[index], str) else rows[index].tolist()


# A space, two of its values, and what is stored for them.
SPACES = {
    "text": (spaces.Text(9, min_length=0), "", "go", "", "go"),
    "mission": (
        spaces.Dict(mission=Mission(), turn=DIGIT),
        {"mission": "get the key", "turn": 0},
        {"mission": "go", "turn": 1},
        {"mission": "get the key", "turn": 0},
        {"mission": "go", "turn": 1},
    ),
    "sequence": (spaces.Sequence(DIGIT), (), (4, 5), [], [4, 5]),
    "stacked": (spaces.Sequence(PAIR, stack=True), ONE, TWO, [[1, 1]], [[2, 2], [2, 2]]),
    "sequence of dicts": (spaces.Sequence(spaces.Dict(x=PAIR)), (), ({"x": ONE[0]},), {"x": []}, {"x": [[1, 1]]}),
    "sequence of text": (spaces.Sequence(spaces.Text(3)), (), ("a", "bc"), "[]", json.dumps(["a", "bc"])),
    "nested sequence": (spaces.Sequence(spaces.Sequence(DIGIT)), ((),), ((1,), (2, 3)), "[[]]", "[[1], [2, 3]]"),
    "graph": (
        spaces.Graph(PAIR, DIGIT),
        spaces.GraphInstance(ONE, None, None),
        spaces.GraphInstance(TWO, np.array([7]), np.array([[0, 1]], np.int32)),
        {"nodes": [[1, 1]], "edges": [], "edge_links": []},
        {"nodes": [[2, 2], [2, 2]], "edges": [7], "edge_links": [[0, 1]]},
    ),
    "graph without edges": (
        spaces.Graph(PAIR, None),
        spaces.GraphInstance(ONE, None, None),
        spaces.GraphInstance(TWO, None, None),
        {"nodes": [[1, 1]]},
        {"nodes": [[2, 2], [2, 2]]},
    ),
    "one of": (
        spaces.OneOf([PAIR, spaces.Text(3)]),
        (0, ONE[0]),
        (1, "a"),
        {"index": 0, "options": ([1, 1], "")},
        {"index": 1, "options": ([0, 0], "a")},
    ),
}


@pytest.mark.parametrize("name", SPACES)
@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_spaces_without_a_fixed_shape(circular, name, mode):
    space, first, last, stored_first, stored_last = SPACES[name]
    buffer, env, action = circular(), Scripted(space, first, last), last
    if mode:
        env = SyncVectorEnv([lambda: Scripted(space, first, last)] * 2, autoreset_mode=mode)
        action = gym.vector.utils.concatenate(space, [last] * 2, gym.vector.utils.create_empty_array(space, 2))
    env = Record(env, buffer)
    for _ in range(2):
        env.reset()
        env.step(action)
    env.close()
    rows = buffer.at(slice(None))
    assert len(rows) == (4 if mode else 2)
    assert [plain(rows[field], -1) for field in ("obs", "action", "next_obs")] == [stored_first, *[stored_last] * 2]
    assert buffer.info()["schema"] == circular(schema=schema_of(space, space)).info()["schema"]


def test_a_space_that_says_nothing_is_refused(circular):
    with pytest.raises(rb.InvalidRequest, match="a shape and a dtype"):
        Record(Scripted(gym.Space()), circular())


@pytest.mark.parametrize(
    ("default", "values", "expected"),
    [
        (0.0, [0, 0.5], [0, 0.5]),
        (0.0, [False, 0.5], [0, 0.5]),
        (-1, [np.uint8(3), None], [3, -1]),
        (-1.0, [None, 2], [-1, 2]),
        ("", [None, "fell"], ["", "fell"]),
        (np.zeros(2), [[1, 2], [0.5, 1]], [[1, 2], [0.5, 1]]),
    ],
)
@pytest.mark.parametrize("nested", [False, True])
def test_a_field_holds_both_its_default_and_its_values(circular, default, values, expected, nested):
    def info_of(value):
        return {"x": {"y": value}} if nested and value is not None else {"x": value}

    buffer = circular()
    with Record(Scripted(infos=map(info_of, values)), buffer, info_keys=info_of(default)) as env:
        for _ in values:
            env.reset()
            env.step(0)
    rows = buffer.at(slice(None))["info.x.y" if nested else "info.x"]
    assert [plain(rows, index) for index in range(2)] == expected


def test_none_without_a_default_names_the_fix(circular):
    buffer = circular()
    with Record(Scripted(infos=[{"x": 1}, {"x": None}]), buffer, info_keys=["x"]) as env:
        env.reset()
        env.step(0)
        with pytest.raises(rb.InvalidRequest, match="give a default"):
            env.step(0)
    assert stored(buffer, "info.x") == [1]


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_a_dotted_info_key_finds_a_nested_value(circular, mode):
    def make():
        return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1", max_episode_steps=2))

    buffer = circular()
    env = Record(SyncVectorEnv([make], autoreset_mode=mode) if mode else make(), buffer, info_keys={"episode.r": 0.0})
    env.reset(seed=0)
    for _ in range(2):
        env.step(env.action_space.sample())
    env.close()
    assert stored(buffer, "info.episode.r") == [0, 2]
