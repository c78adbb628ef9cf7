"""Merging the batch, time and agent axes of arrays that do not all have them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..protocol.errors import InvalidRequest

AXES = ("batch", "time", "agent")


def count_agents(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The agent axis that the given per-row shapes have in common."""
    sizes = {shape[0]: name for name, shape in shapes.items()}
    if len(sizes) != 1:
        found = ", ".join(f"'{name}' has {size}" for size, name in sizes.items()) or "no field has one"
        raise InvalidRequest(f"the agent axis is unclear ({found}): name the fields without it in shared=")
    return next(iter(sizes))


def merge(array: Any, has: list[str], merged: Mapping[str, int]) -> Any:
    """`array`, whose leading axes are `has`, with the `merged` ones as its first axis. Those it lacks are repeated."""
    if isinstance(array, list):  # Values of variable length: merge their positions.
        values = [step for window in array for step in window] if "time" in has else array
        places = np.arange(len(values)).reshape((len(array), -1)[: len(has)])
        return np.fromiter(values, object, len(values))[merge(places, has, merged)].tolist()
    missing = [axis for axis in merged if axis not in has]
    array = array.reshape((1,) * len(missing) + array.shape)
    order = missing + has
    array = np.moveaxis(array, [order.index(axis) for axis in merged], range(len(merged)))
    rest = array.shape[len(merged) :]
    return np.array(np.broadcast_to(array, (*merged.values(), *rest)), order="C").reshape(
        math.prod(merged.values()), *rest
    )
