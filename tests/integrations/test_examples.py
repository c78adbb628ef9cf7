"""Runs the examples as their users do."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from servers import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"
UNREACHABLE = "--target=501"  # An episode is cut off at 500.


@pytest.fixture
def start(tmp_path):
    processes = []

    def start(*arguments, example="apex_cartpole"):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [sys.executable, EXAMPLES / f"{example}.py", *arguments]
        processes.append(subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def finish(process, status=0):
    """The actors and the private server share the output pipe, so this also waits for each of them to end."""
    output, _ = process.communicate(timeout=240)
    assert process.returncode == status and "Traceback" not in output, output
    return output


def test_it_learns_on_a_private_server(start):
    output = finish(start("--seed=1"))
    assert float(re.search(r"Solved: mean return ([\d.]+)", output)[1]) >= 195


def test_ctrl_c_ends_every_process(start):
    run = start(UNREACHABLE)
    assert any("mean return" in line for line in run.stdout)
    os.killpg(run.pid, signal.SIGINT)
    finish(run, 130)


def test_roles_start_in_any_order_and_end_with_the_learner(start, client):
    url = f"--url={client.url}"
    for _ in range(2):  # The second run meets what the first left on the server.
        early_actor = start("actor", url)
        learner = start("learner", url, "--updates=300", UNREACHABLE)
        assert "Not solved" in finish(learner, 1)
        assert finish(early_actor) == ""
        assert len(client.buffer("cartpole")) >= 1000

    client.delete("cartpole")
    learner = start("learner", url, UNREACHABLE)
    buffer = client.buffer("cartpole", timeout=60)
    late_actor = start("actor", url)
    eventually(lambda: len(buffer), 60)
    learner.terminate()
    finish(learner, 130)
    assert finish(late_actor) == ""


def test_atari_stores_stacked_frames_and_publishes_its_network(start, client):
    options = ["--actors=1", "--updates=3", "--min-size=100", "--capacity=1000", "--device=cpu"]
    assert "Made 3 updates" in finish(start(f"--url={client.url}", *options, example="apex_atari"))
    rows = client.buffer("atari").at(slice(100))
    assert rows["obs"].shape == (100, 4, 84, 84) and rows["obs"].any()
    assert (rows["obs"][:, 1:] == rows["next_obs"][:, :-1]).all()
    version, state_dict = client.fetch("atari-policy")
    assert version == 2 and state_dict["advantages.weight"].shape == (6, 512)


def test_token_rollouts_learn_from_recent_policies_only(start):
    first, last, lag = map(float, re.findall(r"\d+(?:\.\d+)?", finish(start(example="token_rollouts")))[-3:])
    assert first < 0.4 and last > 0.9 and lag <= 2


@pytest.mark.parametrize(
    "arguments", [["sac", "--steps=120"], ["sac", "--steps=120", "--builtin"], ["dqn", "--steps=1300"]]
)
def test_stable_baselines3_trains_and_reports_its_speed(start, arguments):
    assert re.search(r"[\d,.]+ steps/s; mean return -?\d+", finish(start(*arguments, example="sb3")))
