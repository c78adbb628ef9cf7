"""The table of workloads and their targets.

To add a workload, add a row here and an entry of the same name to `WORKLOADS` in `trial/with_replaybank.py`
and in the module of each peer that can do the same work.
"""

from dataclasses import dataclass

from benchmarks.contestants import CPPRB, MACHINE, REPLAYBANK, REVERB, Contestant
from benchmarks.trial.shapes import ADDS, LEARNS


@dataclass(frozen=True)
class Target:
    """The ratio that replaybank's figure should reach against another figure of the same run."""

    ratio: float
    contestant: Contestant
    workload: str | None = None  # None: the workload that has this target

    def baseline(self, own: "Workload") -> "Workload":
        """The workload whose figure is the ratio's denominator."""
        return WORKLOADS[self.workload] if self.workload else own


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    work: str
    targets: tuple[Target, ...]
    needs_frames: bool = False
    lower_is_better: bool = False


_TABLE = (
    Workload(
        "state_add",
        "steps/s",
        "`writer.add`, one step at a time (17 + 6 + 17 floats, reward, flag), until flushed",
        (Target(6, REVERB),),
    ),
    Workload(
        "state_append",
        "rows/s",
        "`buffer.append` of 64 state rows, each call acknowledged",
        (Target(5, REVERB),),
    ),
    Workload(
        "vector_add",
        "steps/s",
        "`writer.add` for 64 environments at once, counting each environment's step, until flushed",
        (Target(20, REVERB, "state_add"),),
    ),
    Workload(
        "state_learn",
        "batches/s",
        "`batches(256)` from 1M state rows, data and weights read, priorities sent back",
        (Target(15, REVERB), Target(1.25, CPPRB)),
    ),
    Workload(
        "state_learn_n_step",
        "batches/s",
        "`state_learn` with `n_step=3, gamma=0.99`, from rows appended as one stream",
        (Target(0.75, REPLAYBANK, "state_learn"),),
    ),
    Workload(
        "queue_move",
        "rows/s",
        "state rows through a queue, from `writer.add` in one process to `batches(256)` in another",
        (Target(3, REVERB),),
    ),
    Workload(
        "pixel_add",
        "steps/s",
        "`writer.add` of Atari `obs` and `next_obs` stacks (4x84x84), each step once, until flushed",
        (Target(2, REVERB),),
        needs_frames=True,
    ),
    Workload(
        "pixel_learn",
        "batches/s",
        "`batches(32)` of Atari steps, decoded, weights read, priorities sent back",
        (Target(3, REVERB),),
        needs_frames=True,
    ),
    Workload(
        "sequence_learn",
        "batches/s",
        "`batches(16)` of 64-step windows of 84x84 frames, decoded, weights read, priorities sent back",
        (Target(2, REVERB),),
        needs_frames=True,
    ),
    Workload(
        "camera_add",
        "steps/s",
        "`writer.add` of 6,000 steps with two 128x128x3 cameras of noise in `obs` and `next_obs`, until flushed",
        (Target(1.5, REVERB),),
    ),
    Workload(
        "camera_learn",
        "batches/s",
        "`batches(256)` of those steps (50 MB) on the server's machine, weights read, priorities sent back",
        (Target(4, REVERB), Target(1.2, CPPRB)),
    ),
    Workload(
        "camera_learn_socket",
        "batches/s",
        "`camera_learn` by a learner that cannot see the server's files",
        (Target(0.8, MACHINE),),
    ),
    Workload(
        "camera_learn_cold",
        "batches/s",
        "`sample(256)` of those steps, each time with the page cache dropped, priorities sent back",
        (Target(0.7, MACHINE),),
    ),
    Workload(
        "state_bytes",
        "bytes/step",
        "growth of the server's resident memory over 60,000 state steps, at a capacity of 1M",
        (Target(0.1, REVERB),),
        lower_is_better=True,
    ),
    Workload(
        "pixel_bytes",
        "bytes/step",
        "growth of the server's memory and block files over the Atari steps (10,000 a game), at a capacity of 1M",
        (Target(0.55, REVERB),),
        needs_frames=True,
        lower_is_better=True,
    ),
)

_SWEEP = [
    Workload(name, unit, shape.work, (Target(2, REVERB),))
    for shapes, unit in ((ADDS, "steps/s"), (LEARNS, "batches/s"))
    for name, shape in shapes.items()
]

WORKLOADS = {workload.name: workload for workload in (*_TABLE, *_SWEEP)}
GROUPS = {"headline": list(_TABLE), "sweep": _SWEEP}
