"""Ape-X on CartPole over Ray: shards, actors and one learner. The learning code is apex_cartpole.py's.

    python examples/apex_ray.py [--shards 2] [--actors 2]

It uses the cluster that RAY_ADDRESS names, or starts one on this machine.
"""

import argparse

import apex_cartpole
import numpy as np
import ray

from replaybank.integrations.ray import start_shards


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--updates", type=int, default=30_000)
    parser.add_argument("--target", type=float, default=195)
    args = parser.parse_args()

    ray.init(include_dashboard=False)
    ray.cloudpickle.register_pickle_by_value(apex_cartpole)  # Other nodes do not have the file.
    learner_seed, *actor_seeds = np.random.SeedSequence(args.seed).spawn(1 + args.actors)
    # CartPole is light, so nothing reserves a CPU and it runs on a laptop too.
    with start_shards(args.shards, num_cpus=0) as client:
        act = ray.remote(num_cpus=0)(apex_cartpole.act)
        actors = [act.remote(client, seed) for seed in actor_seeds]
        try:
            apex_cartpole.learn(client, learner_seed, args.updates, args.target)
        finally:
            for actor in actors:
                ray.cancel(actor, force=True)


if __name__ == "__main__":
    main()
