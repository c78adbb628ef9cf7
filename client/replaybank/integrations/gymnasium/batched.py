"""Telling whether an environment is a batch of them, and when it resets its members."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from ...protocol.arrays import Array, as_array
from ...protocol.errors import InvalidRequest
from ...writing.streams import checked_autoreset
from .spaces import Space, form_of, leaves


def attribute(env: Any, name: str) -> Any:
    """From the outermost layer that has it, or None. Vector wrappers have no `get_wrapper_attr`."""
    while env is not None:
        if hasattr(env, name):
            return getattr(env, name)
        env = getattr(env, "env", None)
    return None


def is_batched(env: Any) -> bool:
    """Simulators such as Isaac Lab and ManiSkill are a plain `gym.Env` with `num_envs`."""
    if isinstance(env, gym.vector.VectorEnv):
        return True
    count, single_space = attribute(env, "num_envs"), attribute(env, "single_observation_space")
    if not isinstance(count, int | np.integer):
        return False
    if single_space is not None:
        return bool(count > 1 or single_space != env.observation_space)  # A wrapper may unpack a batch of one.
    if "autoreset_mode" in env.metadata:
        return True
    shapes = [field.shape for field in leaves(form_of(env.observation_space).fields)]
    return bool(count > 1) and all(shape[:1] == (count,) for shape in shapes)


def single_space(env: Any, name: str) -> Space:
    """Where there is no `single_` space the other one serves: it has the same structure and dtypes."""
    space = attribute(env, f"single_{name}")
    return getattr(env, name) if space is None else space


def autoreset_of(env: Any) -> str:
    resets_itself = attribute(env, "auto_reset")  # ManiSkill's vector wrapper.
    if resets_itself is False:
        return "disabled"
    # The attribute comes first: vector environments of one class can share one metadata dict.
    declared = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    if declared is not None:
        return checked_autoreset(declared)
    if resets_itself is True:
        return "same_step"
    if isinstance(env, gym.vector.VectorEnv):
        raise InvalidRequest(
            "this vector environment does not say when it resets: set env.metadata['autoreset_mode'] to "
            "'next_step', 'same_step' or 'disabled'"
        )
    if any(base.__module__.startswith("mani_skill.") for base in type(env.unwrapped).__mro__):
        return "disabled"
    return "same_step"  # As Isaac Lab and the simulators that follow it do, mostly without saying so.


def envs_to_reset(count: int, arguments: Mapping[str, Any]) -> Array:
    """The mask of the environments that `reset(**arguments)` is for."""
    options = arguments.get("options") or {}
    chosen = np.zeros(count, bool)
    # As Gymnasium, ManiSkill and Isaac Lab name them.
    for selection in (options.get("reset_mask"), options.get("env_idx"), arguments.get("env_ids")):
        if selection is not None:
            envs = as_array(selection, "the environments to reset")
            if envs.size:
                chosen[envs] = True
            return chosen
    return ~chosen
