"""Merging the batch, time and agent axes of arrays that do not all have them."""

import math
from collections.abc import Mapping

import numpy as np

from .protocol.arrays import Array
from .protocol.errors import InvalidRequest

AXES = ("batch", "time", "agent")


def count_agents(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """The agent axis that the given per-row shapes have in common."""
    sizes = {shape[0]: name for name, shape in shapes.items()}
    if len(sizes) != 1:
        found = ", ".join(f"'{name}' has {size}" for size, name in sizes.items()) or "no field has one"
        raise InvalidRequest(f"the agent axis is unclear ({found}): name the fields without it in shared=")
    return next(iter(sizes))


def merge(array: Array, has: list[str], merged: Mapping[str, int]) -> Array:
    """`array`, whose leading axes are `has`, with the `merged` ones as its first axis. Those it lacks are repeated."""
    missing = [axis for axis in merged if axis not in has]
    array = array.reshape((1,) * len(missing) + array.shape)
    order = missing + has
    array = np.moveaxis(array, [order.index(axis) for axis in merged], range(len(merged)))
    rest = array.shape[len(merged) :]
    return np.array(np.broadcast_to(array, (*merged.values(), *rest)), order="C").reshape(
        math.prod(merged.values()), *rest
    )
