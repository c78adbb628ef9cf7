"""The setting that makes a buffer hand out windows of steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Sequences:
    """Batches of shape `[batch, length, ...]`. A window starts every `stride` steps from an episode's start.

    `episodes`: "pad" zero-fills past an episode's end, "within" draws only whole windows, and "across" runs through
    episode ends. `first_only` fields, such as a recurrent state, come for the first step alone, as `[batch, ...]`.
    """

    length: int
    stride: int = 1
    episodes: Literal["pad", "within", "across"] = "pad"
    first_only: Sequence[str] = ()
