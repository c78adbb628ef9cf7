"""Rows whose values follow from their number, so that a sample proves itself."""

import functools
import hashlib
from dataclasses import dataclass, field

import numpy as np

from .streams import Step

# No observation is named, so that the server cuts no stream on its own.
USUAL_ROLES = {"obs": None}
OTHER_ROLES = [USUAL_ROLES | {"reward": "pay"}, USUAL_ROLES | {"truncated": "late"}]
WRITABLE = ("pixels", "text", "reward", "pay")
NEWEST_VERSION = 3


@dataclass(eq=False, repr=False)
class Row(Step):
    values: dict = field(default_factory=dict)
    id: int = -1
    has_stream: bool = False
    priority: float | None = None
    earlier_priorities: list = field(default_factory=list)  # A kill may bring one of them back.
    was_padded: bool = False  # Its window was made drawable while its stream was silent.
    was_passed_over: bool = False
    was_given_back: bool = False

    @property
    def version(self):
        return self.values["version"]

    def __repr__(self):
        return f"<row {self.n}>"

    def take_flags(self, roles):
        self.terminated = self.values["terminated"]
        self.truncated = self.values[roles.get("truncated", "truncated")]

    def set_priority(self, priority):
        self.earlier_priorities.append(self.priority)
        self.priority = priority


@functools.lru_cache(maxsize=256)
def frame(n):
    """Every third is noise, which stays raw. The others are stored as differences."""
    if n % 3 == 0:
        return np.frombuffer(hashlib.shake_128(str(n).encode()).digest(1024), np.uint8).reshape(32, 32)
    pixels = (np.arange(1024) // 64).astype(np.uint8)
    pixels[[n % 1024, n // 1024 % 1024]] = 200, 100
    return pixels.reshape(32, 32)


def writable_values(n):
    """Neighbours share a frame, and some share a text."""
    return {
        "pixels": np.stack([frame(n), frame(n + 1)]),
        "text": "é" * (n % 3) + str(n) * (n % 2),
        "reward": np.float32(n % 7),
        "pay": np.float32(n % 5 - 2),
    }


def make_row(n, random):
    flags = {name: np.bool_(random.random() < 0.12) for name in ("terminated", "truncated", "late")}
    numbers = {"n": np.int64(n), "next_n": np.int64(-n), "version": np.int64(random.randint(0, NEWEST_VERSION))}
    return Row(n, 0, False, False, values=numbers | flags | writable_values(n))


def columns(rows):
    """From a dict for each row, to what `append` takes."""
    lists = {name: [row[name] for row in rows] for name in rows[0]}
    return {name: values if name == "text" else np.stack(values) for name, values in lists.items()}
