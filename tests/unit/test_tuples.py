"""A tuple among the first rows may hold rows or fields."""

import collections

import numpy as np
import pytest

import replaybank as rb

Transition = collections.namedtuple("Transition", "obs action")
GRID = np.arange(12).reshape(3, 4)
SQUARE = GRID[:, :3]


def test_the_tuples_of_zip_are_rows(circular):
    buffer, steps = circular(), [Transition(GRID[n], n) for n in range(3)]
    for _ in range(2):
        buffer.append(Transition(*zip(*steps, strict=True)))
    np.testing.assert_equal(buffer.at([3, 4, 5]).data, {"obs": GRID, "action": [0, 1, 2]})


@pytest.mark.parametrize(
    "rows",
    [
        {"obs": tuple(GRID), "action": np.arange(4)},
        {"obs": (np.zeros((2, 3)), np.ones(2)), "action": np.arange(2)},
        {"obs": Transition(*SQUARE[:2, :2]), "action": np.arange(2)},
    ],
    ids=["not as many as rows", "unlike each other", "namedtuple"],
)
def test_a_tuple_that_cannot_be_rows_holds_fields(circular, rows):
    buffer = circular()
    buffer.append(rows)
    stored = buffer.at(slice(None)).data
    assert type(stored["obs"]) is tuple
    np.testing.assert_equal(stored, rows)


@pytest.mark.parametrize(
    "rows",
    [
        {"obs": tuple(GRID), "next_obs": tuple(GRID + 1)},
        {"obs": tuple(SQUARE), "reward": [0, 1, 2]},
        {"obs": tuple({"x": row} for row in SQUARE), "reward": [0, 1, 2]},
        {"obs": tuple(SQUARE), "action": (np.zeros(3), np.zeros((3, 2)))},
    ],
    ids=["only tuples", "square", "dicts", "beside a tuple of fields"],
)
def test_a_tuple_that_could_be_either_is_never_stored_transposed(circular, rows):
    buffer, complaint = circular(), "'obs' is a tuple that could be 3 rows or 3 fields"
    with pytest.raises(rb.InvalidRequest, match=complaint):
        buffer.append(rows)
    with buffer.writer(num_envs=3, autoreset="disabled") as writer, pytest.raises(rb.InvalidRequest, match=complaint):
        writer.add(rows)
    assert buffer.info()["schema"] is None


@pytest.mark.parametrize(("obs", "first"), [(rb.Field(3), SQUARE[0]), ((rb.Field(),) * 3, SQUARE[:, 0])])
def test_a_schema_settles_it(circular, obs, first):
    buffer = circular(schema={"obs": obs})
    buffer.append({"obs": tuple(SQUARE)})
    assert np.ravel(buffer.at([0])["obs"]).tolist() == first.tolist()


def test_record_knows_that_a_tuple_space_holds_fields(circular):
    import gymnasium as gym

    from replaybank.integrations.gymnasium import Record

    buffer = circular()
    env = Record(gym.make_vec("Blackjack-v1", num_envs=3), buffer)  # As many environments as parts.
    obs, _ = env.reset(seed=0)
    env.step(np.zeros(3, np.int64))
    env.close()
    np.testing.assert_equal(buffer.at(slice(None))["obs"], obs)
