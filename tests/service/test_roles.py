"""Flags and next-step fields under the names that other libraries use."""

import numpy as np
import pytest

import replaybank as rb
from checks import stored

NEVER, AT_1, BUT_1 = [0, 0, 0], [0, 1, 0], [1, 0, 1]
# An episode of two steps, and the first step of the next.
STEPS = {"n": [0, 1, 2], "reward": [1, 4, 100], "next_x": [10, 11, 12]}


def first_transition(buffer, **options):
    batch = buffer.sample(100, **{"n_step": 3, "gamma": 0.5} | options)
    row = batch["n"].tolist().index(0)
    return {name: batch[name][row] for name in buffer.info()["schema"]} | {"discounts": batch.discounts[row]}


def filled(circular, rows, **settings):
    buffer = circular(**settings)
    buffer.append(rows, stream="a")
    return buffer


@pytest.mark.parametrize(
    ("flags", "roles", "discount"),
    [
        ({"terminated": NEVER, "truncation": AT_1}, None, 0.25),
        ({"terminated": NEVER, "done": AT_1}, None, 0.25),
        ({"terminated": NEVER, "is_last": AT_1}, None, 0.25),
        ({"terminated": NEVER, "timeout": np.array(AT_1, bool)}, None, 0.25),
        ({"terminated": NEVER, "info": {"TimeLimit.truncated": AT_1}}, None, 0.25),
        ({"terminated": NEVER, "extras": {"time_outs": AT_1}}, None, 0.25),
        ({"terminals": NEVER, "timeouts": AT_1}, None, 0.25),
        ({"terminations": AT_1, "truncations": NEVER}, None, 0),
        ({"isTerminal": AT_1}, None, 0),
        ({"not_done": BUT_1}, None, 0),
        ({"discount": BUT_1}, None, 0),
        ({"dones": AT_1, "masks": BUT_1}, None, 0),
        ({"dones": AT_1, "masks": [1, 1, 1]}, None, 0.25),
        ({"dones": AT_1, "masks": BUT_1}, {"terminated": "dones"}, 0),
        ({"terminals": AT_1, "masks": [1, 1, 1]}, {"continues": "masks"}, 0.25),
        ({"done": AT_1, "truncated": AT_1}, {"done": "done"}, 0.25),
        ({"done": AT_1, "truncated": NEVER}, {"done": "done"}, 0),
        ({"discount": BUT_1, "extras": {"state_extras": {"truncation": AT_1}}}, {"done": "discount"}, 0.25),
        ({"discount": BUT_1, "truncation": NEVER}, {"done": "discount"}, 0),
        ({"over": NEVER, "truncation": AT_1}, {"terminated": "over"}, 0.25),
    ],
)
def test_a_return_stops_at_a_flag_under_any_usual_name(circular, flags, roles, discount):
    buffer = filled(circular, STEPS | flags, roles=roles)
    found = first_transition(buffer)
    assert (found["reward"], found["next_x"], found["discounts"]) == (3, 11, discount)
    last = buffer.at([1])
    assert all(found[name] == last[name][0] for name in buffer.info()["schema"] if name not in STEPS)
    assert buffer.info()["episodes"]["return"]["mean"] == 5


@pytest.mark.parametrize(
    "marks",
    [
        {"is_first": BUT_1},
        {"episode_starts": np.array(BUT_1, bool)},
        {"step_type": [0, 1, 0]},
        {"episode_id": [7, 7, 8]},
    ],
)
@pytest.mark.parametrize("rows_at_once", [1, 3])
def test_a_return_stops_before_a_step_that_starts_an_episode(circular, marks, rows_at_once):
    buffer, rows = circular(), STEPS | marks | {"terminated": NEVER}
    for chosen in np.arange(3).reshape(-1, rows_at_once):
        buffer.append({name: np.array(values)[chosen] for name, values in rows.items()}, stream="a")
    found = first_transition(buffer)
    assert (found["reward"], found["discounts"]) == (3, 0.25)


@pytest.mark.parametrize(
    "roles", [None, {"reward": "next.reward", "terminated": "next.terminated", "next": ["next.observation"]}]
)
def test_torchrl_s_layout(circular, roles):
    following = {"observation": [1, 2, 51], "reward": [1, 4, 100], "done": AT_1, "terminated": NEVER}
    rows = {"n": [0, 1, 2], "observation": [0, 1, 50], "done": NEVER, "terminated": NEVER, "next": following}
    rows["reward"] = [0, 1, 4]
    found = first_transition(filled(circular, rows, roles=roles))
    assert [found[name] for name in ("next.reward", "next.observation", "next.done", "discounts")] == [3, 2, 1, 0.25]


@pytest.mark.parametrize("name", ["obs_next", "new_obs", "obs_tp1", "nextObs"])
def test_a_next_observation_under_another_name_comes_from_the_last_step(circular, name):
    rows = STEPS | {"obs": [0, 1, 2], name: [1, 2, 3], "terminated": NEVER, "is_prime": [0, 0, 1], "new_goal": AT_1}
    found = first_transition(filled(circular, rows))
    assert (found[name], found["is_prime"], found["new_goal"]) == (3, 0, 0)


def test_a_reward_under_another_name_is_a_float_and_is_summed(circular):
    buffer = circular()
    with buffer.writer() as writer:
        for n, reward in enumerate([0, 0.5]):
            writer.add({"n": n, "rew": reward, "next_n": n + 1, "terminated": False})
    assert first_transition(buffer)["rew"] == 0.25


@pytest.mark.parametrize(
    ("fields", "fix"),
    [
        ({"done": AT_1}, r"roles=\{'terminated': 'done'\}"),
        ({"dones": AT_1, "timeouts": AT_1}, r"roles=\{'done': 'dones'\}"),
        ({"discount": BUT_1, "truncation": AT_1}, r"otherwise use roles=\{'done': 'discount'\}"),
        ({"discount": [0.5] * 3}, "other than 0 and 1"),
        ({"dones": NEVER, "masks": BUT_1}, "is 0 where 'dones' is not set"),
        ({"terminals": AT_1, "masks": BUT_1}, r"roles=\{'continues': 'masks'\}"),
        ({"terminated": NEVER, "mask": BUT_1}, r"roles=\{'continues': None\}"),
        ({"terminated": NEVER, "timeout": [0.0, 1.0, 0.0]}, r"roles=\{'truncated': 'timeout'\}"),
        ({"terminated": NEVER, "truncations": {"a": AT_1, "b": NEVER}}, "'truncations.b' as one array"),
        ({"terminated": NEVER, "done": [0, 0, 1], "next_done": AT_1}, "'done' or 'next_done'"),
        ({"terminated": NEVER, "episode_start": [17] * 3}, r"roles=\{'first': None\}"),
        ({"terminal": AT_1, "termination": NEVER}, r"roles=\{'terminated': 'its name'\}"),
        ({"terminated": NEVER, "obs": [0, 1, 2], "obs2": [1, 2, 3]}, r"roles=\{'next'"),
    ],
)
def test_what_is_unclear_is_stored_and_refused_for_a_return(circular, fields, fix):
    buffer = filled(circular, STEPS | fields)
    assert len(buffer.sample(1)) == 1
    with pytest.raises(rb.InvalidRequest, match=fix):
        first_transition(buffer)


@pytest.mark.parametrize(
    ("fields", "roles"),
    [
        ({"mask": BUT_1}, {"continues": None}),
        ({"done": AT_1}, {"done": None}),
        ({"last": [3, 4, 5], "next_terminated": AT_1, "next_is_first": AT_1}, None),
        ({"mask": np.zeros((3, 5)), "discounts": [[1, 0]] * 3}, None),
        ({"truncated": NEVER, "term": [1, 2, 3], "timeout": [30, 29, 28], "step_type": NEVER}, None),
        ({"terminal": ["ls", "cd", "rm"]}, None),
        ({"obs": {"done": AT_1, "next_piece": AT_1}}, None),
        ({"info": {"episode": {"l": [0, 5, 0]}}}, None),
    ],
)
def test_other_fields_end_nothing(circular, fields, roles):
    assert first_transition(filled(circular, STEPS | fields | {"terminated": NEVER}, roles=roles))["reward"] == 28


@pytest.mark.parametrize("flags", [{"terminated": NEVER, "truncation": AT_1}, {"done": AT_1}, {"is_last": AT_1}])
def test_a_window_stops_there_too(circular, flags):
    batch = filled(circular, STEPS | flags, sequences=rb.Sequences(3)).sample(2)
    assert sorted(batch.valid.sum(axis=1)) == [1, 2] and 2 not in batch["n"]


@pytest.mark.parametrize(
    "flags",
    [
        {"start_of_episode": [1, 0, 0] * 2, "discount": [1, 0, 0] * 2},
        {"step_type": [0, 1, 2] * 2, "discount": [0, 1, 0] * 2},
        {"episode_index": [0] * 3 + [1] * 3},
        {"terminated": [0, 0, 1] * 2, "truncated": [0] * 6, "done": [0, 0, 0, 1, 0, 0]},
    ],
)
def test_a_window_holds_a_whole_episode_when_a_flag_is_not_on_its_last_row(circular, flags):
    buffer = circular(sequences=rb.Sequences(3, stride=3))
    buffer.append({"n": range(6)} | flags, stream="a")
    assert sorted(buffer.sample(2)["n"].tolist()) == [[0, 1, 2], [3, 4, 5]]


def test_windows_across_episodes_still_run_through_dreamer_s_flags(circular):
    rows = STEPS | {"is_first": BUT_1, "is_last": NEVER, "is_terminal": NEVER}
    assert filled(circular, rows, sequences=rb.Sequences(3, episodes="across")).sample(1)["n"].tolist() == [[0, 1, 2]]


def test_the_filler_after_a_time_limit_under_another_name_is_dropped(circular):
    buffer = circular()
    with buffer.writer(num_envs=1, autoreset="next_step") as writer:
        for n in range(4):
            writer.add({"n": [n], "terminated": [False], "truncation": [n == 1]})
    assert stored(buffer) == [0, 1, 3]


def test_a_role_that_is_given_leaves_the_others_as_they_are(circular):
    buffer = filled(
        circular, {"n": [0, 1], "pay": [1, 2], "next_n": [1, 2], "terminated": [0, 0]}, roles={"reward": "pay"}
    )
    assert buffer.info()["roles"] == {"reward": "pay"} and first_transition(buffer)["next_n"] == 2


@pytest.mark.parametrize("name", ["terminated", "truncated", "done"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (2,)])
def test_nan_in_a_flag_is_refused_by_name_and_costs_no_other_step(circular, name, dtype, shape):
    good, bad = np.zeros((2, *shape), dtype), np.zeros((2, *shape), dtype)
    bad.flat[-1] = np.nan
    buffer, refused = circular(), pytest.raises(rb.InvalidRequest, match=f"'{name}' holds NaN")
    with refused:
        buffer.append({name: bad})
    with buffer.writer() as single, buffer.writer(num_envs=2, autoreset="same_step") as vector:
        for writer, row in ((single, 1), (vector, slice(None))):
            writer.add({name: good[row]})
            with refused:
                writer.add({name: bad[row]})
        vector.add({name: bad}, skip=[False, True])
    assert len(buffer) == 4
