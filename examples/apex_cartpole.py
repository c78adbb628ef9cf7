"""Ape-X (Horgan et al. 2018) on CartPole: actor processes feed one prioritized double-DQN learner.

    python examples/apex_cartpole.py                       # a private server, the learner and two actors
    python examples/apex_cartpole.py learner --url URL     # or each role on its own, in any order,
    python examples/apex_cartpole.py actor --url URL       # with any number of actors

The learner stops once its greedy policy averages --target over 100 new episodes, and fails if --updates run out first.
Actors stop when the learner does.
"""

import os

# Before NumPy loads: BLAS threads would fight the other processes for the cores.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", VECLIB_MAXIMUM_THREADS="1")

import argparse
import itertools
import multiprocessing
import signal
import sys
import time

import gymnasium as gym
import numpy as np
from tqdm import tqdm

import replaybank as rb
from replaybank.integrations.gymnasium import Record

ENV = "CartPole-v1"
LAYER_SIZES = (4, 64, 64, 2)
OBS_SCALE = np.float32([1.0, 1.0, 0.1, 1.0])  # The pole's angle is a tenth the size of the other inputs.
BATCH_SIZE = 128
N_STEP = 3
GAMMA = 0.99
BETA = 0.4
LEARNING_RATE = 1e-3
SYNC_EVERY = 50  # Updates between copies to the target network and to the actors.
EVALUATE_EVERY = 250
EVALUATION_EPISODES = 100


def initial_params(rng):
    params = {}
    for layer, (inputs, outputs) in enumerate(itertools.pairwise(LAYER_SIZES), 1):
        params[f"w{layer}"] = rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
        params[f"b{layer}"] = np.zeros(outputs, np.float32)
    return params


def forward(params, obs):
    """Each layer's input, then the Q-values."""
    x1 = obs / OBS_SCALE
    x2 = np.maximum(x1 @ params["w1"] + params["b1"], 0)
    x3 = np.maximum(x2 @ params["w2"] + params["b2"], 0)
    return x1, x2, x3, x3 @ params["w3"] + params["b3"]


def greedy(params, obs):
    return forward(params, obs)[-1].argmax(-1)


def td_errors_and_gradients(params, target_params, batch):
    """Of the Huber loss on n-step double-DQN targets, with importance weights."""
    rows = np.arange(len(batch))
    next_q = forward(target_params, batch["next_obs"])[-1][rows, greedy(params, batch["next_obs"])]
    *inputs, q = forward(params, batch["obs"])
    td_errors = q[rows, batch["action"]] - (batch["reward"] + batch.discounts * next_q)

    delta = np.zeros_like(q)
    delta[rows, batch["action"]] = batch.weights(BETA) * td_errors.clip(-1, 1) / len(batch)
    gradients = {}
    for layer, x in reversed(list(enumerate(inputs, 1))):
        gradients[f"w{layer}"], gradients[f"b{layer}"] = x.T @ delta, delta.sum(0)
        delta = (delta @ params[f"w{layer}"].T) * (x > 0)
    return td_errors, gradients


def adam(params, gradients, moments, update):
    """Returns new arrays, so the target network can keep the old ones."""
    step_size = LEARNING_RATE * (1 - 0.999**update) ** 0.5 / (1 - 0.9**update)
    stepped = {}
    for name, gradient in gradients.items():
        mean, square = moments.get(name, (0, 0))
        mean, square = moments[name] = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        stepped[name] = params[name] - step_size * mean / (np.sqrt(square) + 1e-8)
    return stepped


def evaluate(params, rng):
    """The greedy policy's mean return over new episodes, played side by side."""
    envs = gym.make_vec(ENV, EVALUATION_EPISODES)
    obs, _ = envs.reset(seed=int(rng.integers(2**31)))
    returns, playing = np.zeros(EVALUATION_EPISODES), np.ones(EVALUATION_EPISODES, bool)
    while playing.any():
        obs, rewards, terminated, truncated, _ = envs.step(greedy(params, obs))
        returns += rewards * playing
        playing &= ~(terminated | truncated)
    return returns.mean()


def learn(client, seed, updates, target):
    rng = np.random.default_rng(seed)
    params = target_params = initial_params(rng)
    moments = {}
    buffer = client.create("cartpole", capacity=100_000, kind="prioritized", min_size=1_000, if_exists="replace")
    batches = buffer.batches(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA)
    try:
        client.publish("cartpole-policy", {"params": params, "finished": False})
        with batches, tqdm(range(1, updates + 1), unit=" updates") as bar:
            for update, batch in zip(bar, batches, strict=False):
                td_errors, gradients = td_errors_and_gradients(params, target_params, batch)
                batch.update_priorities(abs(td_errors))
                params = adam(params, gradients, moments, update)
                if update % SYNC_EVERY == 0:
                    target_params = params
                    client.publish("cartpole-policy", {"params": params, "finished": False})
                if update % EVALUATE_EVERY == 0 or update == updates:
                    mean_return = evaluate(params, rng)
                    bar.set_postfix_str(f"mean return {mean_return:.0f}")
                    if mean_return >= target:
                        break
    finally:
        client.publish("cartpole-policy", {"params": params, "finished": True})
    result = f"mean return {mean_return:.1f} over {EVALUATION_EPISODES} greedy episodes after {update:,} updates"
    if mean_return < target:
        sys.exit(f"Not solved: {result}; the target is {target:g}.")
    print(f"Solved: {result}; the target was {target:g}.")


def act(client, seed):
    rng = np.random.default_rng(seed)
    # An earlier run's end is no reason to leave.
    while (latest := client.fetch("cartpole-policy")) is None or latest[1]["finished"]:
        time.sleep(0.1)
    version, policy = latest
    env = Record(gym.make(ENV), client.buffer("cartpole"))
    with env.writer:
        while not policy["finished"]:
            # Ape-X gives each actor one rate from a ladder. Drawing one per episode suits any number of actors.
            epsilon = 0.4 ** rng.uniform(0, 4)
            obs, _ = env.reset(seed=int(rng.integers(2**31)))
            terminated = truncated = False
            while not (terminated or truncated):
                action = int(rng.integers(2) if rng.random() < epsilon else greedy(policy["params"], obs))
                obs, _, terminated, truncated, _ = env.step(action)
            version, policy = client.fetch("cartpole-policy", newer_than=version) or (version, policy)


def run_locally(seed, actors, updates, target):
    learner_seed, *actor_seeds = np.random.SeedSequence(seed).spawn(1 + actors)
    with rb.local() as client:
        spawn = multiprocessing.get_context("spawn")
        processes = [spawn.Process(target=act, args=(client, actor_seed)) for actor_seed in actor_seeds]
        on_ctrl_c = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Actors inherit this: stopping them is our job.
        for process in processes:
            process.start()
        signal.signal(signal.SIGINT, on_ctrl_c)
        try:
            learn(client, learner_seed, updates, target)
        finally:
            for process in processes:  # One that started late would wait for another learner.
                process.terminate()
                process.join()


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("role", nargs="?", choices=["learner", "actor"], help="run only this, against a server")
    parser.add_argument("--url", help="a role's server [REPLAYBANK_URL]; its token comes from REPLAYBANK_TOKEN")
    parser.add_argument("--seed", type=int, help="[random]; timing still makes every run different")
    parser.add_argument("--actors", type=positive, default=2, help="how many to start when no role is given [2]")
    parser.add_argument("--updates", type=positive, default=30_000, help="the learner gives up after these [30000]")
    parser.add_argument("--target", type=float, default=195, help="the mean return that counts as solved [195]")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` ends a run as cleanly as Ctrl-C.
    if args.role == "learner":
        learn(rb.connect(args.url), args.seed, args.updates, args.target)
    elif args.role == "actor":
        act(rb.connect(args.url), args.seed)
    elif args.url:
        parser.error("--url needs a role: learner or actor")
    else:
        run_locally(args.seed, args.actors, args.updates, args.target)


if __name__ == "__main__":
    try:
        main()
    except rb.ReplayError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
