"""Ape-X (Horgan et al. 2018) on Atari with PyTorch: actor processes feed one prioritized, dueling double-DQN learner.

    python examples/apex_atari.py --game Pong --actors 8    # on a private server
    python examples/apex_atari.py --url URL                 # on yours, whose dashboard shows the frames

It needs the `atari` extra, and a GPU for the learner to get far.
"""

import argparse
import copy
import itertools
import multiprocessing
import os
import signal
import sys
import threading

import ale_py
import gymnasium as gym
import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import replaybank as rb
from replaybank.integrations.gymnasium import Record

BATCH_SIZE = 64
N_STEP = 3
GAMMA = 0.99
BETA = 0.4
SAMPLES_PER_INSERT = 8  # The server holds back whichever side runs ahead.
LEARNING_RATE = 1e-4
MAX_GRADIENT_NORM = 40
TARGET_EVERY = 1_000  # Updates.
PUBLISH_EVERY = 50  # Updates.
FETCH_EVERY = 100  # An actor's steps.


def make_env(game):
    """Four stacked 84x84 grey frames. The server keeps each frame once, though eight stacks hold it."""
    gym.register_envs(ale_py)
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gym.wrappers.AtariPreprocessing(gym.make(f"ALE/{game}-v5", frameskip=1), frame_skip=4, screen_size=84)
    return gym.wrappers.ClipReward(gym.wrappers.FrameStackObservation(env, 4), -1, 1)


class QNetwork(nn.Module):
    def __init__(self, actions):
        super().__init__()
        self.torso = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, stride=4), nn.ReLU()),
            *(nn.Conv2d(32, 64, 4, stride=2), nn.ReLU()),
            *(nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU()),
        )
        self.value, self.advantages = nn.Linear(512, 1), nn.Linear(512, int(actions))

    def forward(self, frames):
        features = self.torso(frames / 255)
        advantages = self.advantages(features)
        return self.value(features) + advantages - advantages.mean(1, keepdim=True)


def td_errors_of(network, target_network, batch):
    with torch.no_grad():
        best = network(batch["next_obs"]).argmax(1, keepdim=True)
        targets = batch["reward"] + batch.discounts * target_network(batch["next_obs"]).gather(1, best)[:, 0]
    return network(batch["obs"]).gather(1, batch["action"][:, None])[:, 0] - targets


def learn(client, buffer, network, updates, device):
    target_network = copy.deepcopy(network.to(device))
    optimizer = torch.optim.Adam(network.parameters(), LEARNING_RATE, eps=1.5e-4)
    with buffer.batches(BATCH_SIZE, n_step=N_STEP, gamma=GAMMA) as batches:
        for update in tqdm(range(1, updates + 1), unit=" updates"):
            batch = next(batches).to_torch(device)  # The frames travel as bytes and become floats on the device.
            td_errors = td_errors_of(network, target_network, batch)
            losses = nn.functional.huber_loss(td_errors, torch.zeros_like(td_errors), reduction="none")
            optimizer.zero_grad()
            (batch.weights(BETA) * losses).mean().backward()
            nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
            optimizer.step()
            batch.update_priorities(td_errors.abs())
            if update % PUBLISH_EVERY == 0 or update == updates:
                client.publish("atari-policy", network.state_dict())
            if update % TARGET_EVERY == 0:
                target_network.load_state_dict(network.state_dict())
                if (episodes := buffer.info()["episodes"])["recent"]:
                    tqdm.write(f"Mean clipped return of the actors' recent episodes: {episodes['return']['mean']:.1f}")


def end_with_learner():
    """An actor that the ratio holds back would wait for ever for a learner that was killed."""
    multiprocessing.parent_process().join()
    os._exit(1)


@torch.no_grad()
def act(client, game, epsilon, seed):
    threading.Thread(target=end_with_learner, daemon=True).start()
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    env = Record(make_env(game), client.buffer("atari"))
    network, version = QNetwork(env.action_space.n), None
    obs, _ = env.reset(seed=int(rng.integers(2**31)))
    for step in itertools.count():
        if step % FETCH_EVERY == 0 and (latest := client.fetch("atari-policy", newer_than=version)):
            version, state_dict = latest
            network.load_state_dict(state_dict)
        explore = rng.random() < epsilon
        action = rng.integers(env.action_space.n) if explore else network(torch.from_numpy(obs)[None]).argmax()
        obs, _, terminated, truncated, _ = env.step(int(action))
        if terminated or truncated:
            obs, _ = env.reset()


def run(client, args):
    with make_env(args.game) as env:
        network = QNetwork(env.action_space.n)
    buffer = client.create(
        "atari",
        capacity=args.capacity,
        kind="prioritized",
        min_size=args.min_size,
        samples_per_insert=SAMPLES_PER_INSERT,
        if_exists="replace",
    )
    client.publish("atari-policy", network.state_dict())
    epsilons = 0.4 ** np.linspace(1, 8, args.actors)  # The paper's ladder.
    seeds = np.random.SeedSequence(args.seed).spawn(args.actors)
    spawn = multiprocessing.get_context("spawn")
    actors = [spawn.Process(target=act, args=(client, args.game, *own)) for own in zip(epsilons, seeds, strict=True)]
    on_ctrl_c = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Actors inherit this: stopping them is our job.
    for actor in actors:
        actor.start()
    signal.signal(signal.SIGINT, on_ctrl_c)
    try:
        learn(client, buffer, network, args.updates, args.device)
    finally:
        for actor in actors:
            actor.terminate()
            actor.join()
    print(f"Made {args.updates:,} updates; the buffer holds {len(buffer):,} steps.")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--game", default="Pong", help="[Pong]")
    parser.add_argument("--url", help="[a private server]; the token comes from REPLAYBANK_TOKEN")
    parser.add_argument("--actors", type=positive, default=4, help="[4]")
    parser.add_argument("--updates", type=positive, default=500_000, help="[500000]")
    parser.add_argument("--capacity", type=positive, default=1_000_000, help="[1000000]")
    parser.add_argument("--min-size", type=positive, default=20_000, help="steps before the first update [20000]")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="the learner's")
    parser.add_argument("--seed", type=int, help="[random]; timing still makes every run different")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # `kill` ends a run as cleanly as Ctrl-C.
    torch.set_num_threads(1)  # The actors need the cores.
    if args.seed is not None:
        torch.manual_seed(args.seed)
    with rb.connect(args.url) if args.url else rb.local() as client:
        run(client, args)


if __name__ == "__main__":
    try:
        main()
    except (rb.ReplayError, gym.error.Error) as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
