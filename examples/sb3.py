"""Stable-Baselines3 with its replay buffer on a server. It needs the `sb3` and `server` extras.

python examples/sb3.py sac              # SAC learns Pendulum
python examples/sb3.py dqn              # the prioritized DQN learns CartPole
python examples/sb3.py sac --builtin    # the same with the library's own buffer, to compare the speed
"""

import argparse
import contextlib
import sys
import time

import torch
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import replaybank as rb
from replaybank.integrations.sb3 import PrioritizedDQN, ReplayBuffer

ENVS = {"sac": "Pendulum-v1", "dqn": "CartPole-v1"}
STEPS = {"sac": 8_000, "dqn": 30_000}
EVALUATION_EPISODES = 20


def make_model(algorithm, url, seed):
    """Without a URL the model keeps the library's own buffer."""
    options = {"policy": "MlpPolicy", "env": ENVS[algorithm], "learning_rate": 1e-3, "seed": seed}
    if url:
        options["replay_buffer_class"] = ReplayBuffer
        options["replay_buffer_kwargs"] = {"url": url, "name": f"sb3-{algorithm}", "if_exists": "replace"}
    if algorithm == "sac":
        return SAC(**options)
    return (PrioritizedDQN if url else DQN)(
        buffer_size=100_000,
        learning_starts=1_000,
        batch_size=128,
        n_steps=3,
        train_freq=4,
        target_update_interval=250,
        exploration_fraction=0.3,
        **options,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("algorithm", choices=list(ENVS))
    storage = parser.add_mutually_exclusive_group()
    storage.add_argument("--url", help="[a private server]; the token comes from REPLAYBANK_TOKEN")
    storage.add_argument("--builtin", action="store_true", help="use no server, and so no priorities")
    parser.add_argument("--steps", type=int, help=f"[{STEPS['sac']} for sac, {STEPS['dqn']} for dqn]")
    parser.add_argument("--seed", type=int, default=0, help="[0]; timing still makes runs through a server differ")
    args = parser.parse_args()
    if args.steps is not None and args.steps < 1:
        parser.error("--steps must be at least 1")
    torch.set_num_threads(1)  # The networks are too small to gain from more.

    with contextlib.ExitStack() as stack:
        url = None if args.builtin else args.url or stack.enter_context(rb.local()).url
        model = make_model(args.algorithm, url, args.seed)
        if url:
            stack.callback(model.replay_buffer.close)
        started = time.perf_counter()
        model.learn(args.steps or STEPS[args.algorithm])
        speed = model.num_timesteps / (time.perf_counter() - started)
    envs = make_vec_env(ENVS[args.algorithm], EVALUATION_EPISODES, seed=args.seed + 1)
    mean_return, _ = evaluate_policy(model, envs, EVALUATION_EPISODES)
    print(f"{speed:,.1f} steps/s; mean return {mean_return:.0f} over {EVALUATION_EPISODES} greedy episodes.")


if __name__ == "__main__":
    try:
        main()
    except rb.ReplayError as error:
        sys.exit(f"{type(error).__name__}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
