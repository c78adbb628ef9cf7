"""TorchRL's prioritized buffer, in a Ray actor."""

import os
from collections.abc import Callable
from functools import partial

import ray
from torchrl.data import RayReplayBuffer, TensorDictReplayBuffer

from benchmarks.trial.with_torchrl import workloads_on


def _on_fresh_cluster(workload: Callable[[], float]) -> float:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # "local" keeps Ray from joining a cluster that it finds running.
    ray.init(
        address="local",
        num_cpus=len(os.sched_getaffinity(0)),
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address="127.0.0.1",
    )
    try:
        return workload()
    finally:
        ray.shutdown()


_actor_buffer = partial(RayReplayBuffer, replay_buffer_cls=TensorDictReplayBuffer, remote_config={"num_cpus": 0})

WORKLOADS = {name: partial(_on_fresh_cluster, workload) for name, workload in workloads_on(_actor_buffer).items()}
