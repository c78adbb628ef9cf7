"""Who is measured, and what a reader must know to compare them fairly."""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.environments import Environment


@dataclass(frozen=True)
class Contestant:
    name: str
    title: str
    distributions: tuple[str, ...]  # whose versions the report shows
    caveat: str
    environment: Environment | None = None  # None: the interpreter that runs the harness

    @property
    def module(self) -> str:
        return f"benchmarks.trial.with_{self.name.replace('-', '_')}"

    def python(self) -> Path:
        return self.environment.python() if self.environment else Path(sys.executable)


# A TorchRL release has a compiled sum tree that works with one torch release only.
_TORCHRL_ENVIRONMENT = Environment("torchrl", ("torch==2.14.1", "torchrl==0.15.0", "ray"))

REPLAYBANK = Contestant(
    "replaybank",
    "replaybank",
    ("replaybank",),
    "is driven through its public client at default settings (the log on), with a fresh server in another process.",
)
REVERB = Contestant(
    "reverb",
    "Reverb",
    ("dm-reverb", "tensorflow-cpu"),
    "is multi-threaded, so a machine with few cores holds it back, and it writes no log. It runs at the best settings "
    "found for each workload. It has no batched append, so `state_append` writes single steps. Its writers are handed "
    "each observation or frame once, with no `next_obs` and no stacks. `state_learn` samples from 60,000 rows, not 1M. "
    "In `queue_move` an item is a whole batch, so the writer fixes the batch size. In the sweep its fields are flat, "
    "its writer takes one environment, and its learner draws rows that were stored one to a chunk.",
    Environment("reverb", ("dm-reverb==0.14.0", "tensorflow-cpu==2.14.*", "numpy<2")),
)
CPPRB = Contestant(
    "cpprb",
    "cpprb",
    ("cpprb",),
    "runs inside the caller's process: it has no network and no log, and stores pixels raw (56 KB a step). "
    "Its writes go to a full buffer, whose memory is already mapped.",
    Environment("cpprb", ("cpprb==11.0.0",)),
)
TORCHRL = Contestant(
    "torchrl",
    "TorchRL",
    ("torchrl", "torch"),
    "runs inside the caller's process, on one thread. It stores pixels raw, so its pixel buffer holds 20,000 rows.",
    _TORCHRL_ENVIRONMENT,
)
TORCHRL_RAY = Contestant(
    "torchrl-ray",
    "TorchRL on Ray",
    ("torchrl", "torch", "ray"),
    "holds the buffer in a Ray actor and waits for every call. Its pixel buffer holds 20,000 raw rows.",
    _TORCHRL_ENVIRONMENT,
)

MACHINE = Contestant(
    "machine",
    "Bare system calls",
    ("numpy",),
    "are a loopback socket that moves a batch's bytes, or `WILLNEED` and then `preadv` for a batch's frames.",
)

PEERS = {peer.name: peer for peer in (REVERB, CPPRB, MACHINE, TORCHRL, TORCHRL_RAY)}
