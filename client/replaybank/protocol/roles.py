"""Which fields hold the reward, the episode flags and the next observation."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .arrays import Array
from .errors import InvalidRequest
from .schema import Schema


class Roles:
    """A role's field has the role's own name unless `renamed` gives another. Nothing else is guessed."""

    def __init__(self, renamed: Mapping[str, Any] | None) -> None:
        self.renamed = dict(renamed or {})

    def name(self, role: str) -> str:
        return self.renamed.get(role, role)

    def require(self, schema: Schema, role: str, purpose: str) -> str:
        name = self.name(role)
        if name in schema.columns and schema.columns[name].pooled:
            raise InvalidRequest(f"{purpose} needs '{name}' to have the same, small shape in every row")
        if name in schema.fields:
            return name
        if schema.under(name):
            raise InvalidRequest(f"{purpose} needs '{name}' as one array: stack the agents' values along an axis")
        raise InvalidRequest(
            f"{purpose} needs a '{name}' field: add it, or create the buffer with roles={{'{role}': 'its name'}}"
        )

    def flags(self, schema: Schema, purpose: str) -> list[str]:
        """The fields that end an episode: `terminated`, then `truncated` if there is one."""
        names = [self.require(schema, "terminated", purpose)]
        if schema.under(self.name("truncated")):
            names.append(self.require(schema, "truncated", purpose))
        sizes = {math.prod(schema.fields[name].shape) for name in names}
        if 0 in sizes or len(sizes - {1}) > 1:
            raise InvalidRequest(f"{purpose} needs {' and '.join(names)} to hold one flag, or one for each agent")
        return names

    def next_fields(self, schema: Schema, purpose: str) -> list[str]:
        if "next" in self.renamed:
            return [field for name in self.renamed["next"] for field in schema.under(name)]
        if fields := [field for field in schema.fields if field.startswith("next_")]:
            return fields
        raise InvalidRequest(
            f"{purpose} needs a field such as 'next_obs': add it, or create the buffer with roles={{'next': [names]}}"
        )

    def check(self, schema: Schema) -> None:
        """Refuses a role that names no field."""
        for role, names in self.renamed.items():
            for name in names if role == "next" else [names]:
                if not schema.under(name):
                    raise InvalidRequest(
                        f"role '{role}' names '{name}', which is not among the fields {', '.join(schema.fields)}"
                    )


def episode_ends(flags: list[Array]) -> Array:
    """For each row, whether every agent is terminated or truncated."""
    if flags[0].ndim == flags[-1].ndim == 1:
        return np.logical_or(flags[0], flags[-1])
    done = [flag.reshape(len(flag), -1) for flag in flags]
    either: Any = np.logical_or(done[0], done[-1])
    return either.all(axis=1)
