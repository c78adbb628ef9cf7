"""What settings and a schema together decide, worked out before any memory is taken."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.schema.flags import Flags
from replaybank.protocol.schema.roles import Roles
from replaybank.protocol.schema.schema import Column, Schema
from replaybank.protocol.schema.usual_names import is_inside_subtree, present_twin, spelled, usual_role

from .settings import Settings

_READ_BY_THE_SERVER = ("reward", "terminated", "truncated", "done", "continues", "first", "episode", "version")


def as_stored(schema: Schema, given_roles: Mapping[str, Any] | None) -> Schema:
    """For a new table. What the server computes with stays in the rows, such as the rewards of a thousand agents."""
    not_pixels = [name for name in schema.stacks if schema.fields[name].dtype != np.uint8]
    if not not_pixels:
        return schema
    roles = Roles(given_roles, schema.uncut(not_pixels))
    needed = {name for role in _READ_BY_THE_SERVER for name in roles.fields(role)}
    for column, later in _observation_pairs(roles):
        if column.field != later.field:  # Their digests would never agree.
            needed |= {column.name, later.name}
    return schema.uncut(needed.intersection(not_pixels))


class Blueprint:
    """Refuses settings that the schema cannot serve. `reward` and `version` name the fields that can."""

    def __init__(self, settings: Settings, schema: Schema) -> None:
        self.sequences = sequences = settings.sequences
        self.schema = schema
        self.roles = Roles(settings.roles, schema)
        self.roles.check()
        self.first_only = self._first_only()
        self.flags = Flags(self.roles)
        self.observation_pairs = _observation_pairs(self.roles)
        self.episode_ids = [name for name in self.roles.fields("episode") if self._can_name_an_episode(name)]
        self.runs_across_episodes = sequences is not None and sequences.episodes == "across"
        heeds_ends = sequences is not None and (not self.runs_across_episodes or sequences.stride > 1)
        shows_starts = bool(self.flags.starts or self.episode_ids) and not self.runs_across_episodes
        if heeds_ends and not shows_starts:
            self.flags.require_ends("a sequence buffer that heeds episode ends")
        reward, version = (schema.columns.get(self.roles.name(role)) for role in ("reward", "version"))
        self.reward = reward.name if reward and not reward.pooled else None
        usable = version and not version.pooled and version.dtype.kind in "iu" and math.prod(version.shape) == 1
        self.version = version.name if version and usable else None

    def keeps_links_of(self, old: "Blueprint") -> bool:
        """Whether rows that were linked under `old` are right as they are. Cuts that were made stay in any case."""
        compares_more = any(pair not in old.observation_pairs for pair in self.observation_pairs)
        return self._episode_rule() == old._episode_rule() and not compares_more

    def require_version(self) -> None:
        if not self.version:
            name = self.roles.require("version", "min_version")
            raise InvalidRequest(f"min_version needs '{name}' to be one integer, not {self.schema.fields[name]}")

    def _episode_rule(self) -> tuple[object, ...]:
        return self.flags.ends, self.flags.stops, self.flags.starts, self.episode_ids, self.reward

    def _first_only(self) -> tuple[str, ...]:
        names = self.sequences.first_only if self.sequences else ()
        for name in names:
            if not self.schema.under(name):
                raise InvalidRequest(f"first_only names '{name}', which is not among {', '.join(self.schema.fields)}")
        return tuple(field for name in names for field in self.schema.under(name))

    def _can_name_an_episode(self, name: str) -> bool:
        """Not the statistics that Gymnasium puts under `episode`, say."""
        field = self.schema.fields[name]
        return not is_inside_subtree(name) and (field.dtype.kind in "iu" or "episode" in self.roles.given)


def _observation_pairs(roles: Roles) -> list[tuple[Column, Column]]:
    """Each field whose value a row hands on to the next, and the field in which it does."""
    columns, observed = roles.schema.columns, roles.fields("obs")
    if "obs" not in roles.given:  # Beside an `obs`, a `state` is a network's.
        observed = [name for name in observed if spelled(name).startswith("obs")] or observed
    by_spelling = {spelled(name): name for name in columns}
    twins = {later: by_spelling.get(present_twin(later) or "") for later in roles.fields("next")}
    pairs = [(name, later) for later, name in twins.items() if name in observed]
    if not pairs:  # The next observation has a name of the user's own.
        pairs = [(name, later) for name in observed for later in twins if _below(name) == _below(later)]
    if not pairs and "obs" not in roles.given:
        actions = roles.schema.under(roles.name("action"))
        pairs = [
            (name, later) for later, name in twins.items() if name and not usual_role(name) and name not in actions
        ]
    return [(columns[name], columns[later]) for name, later in pairs if _comparable(columns[name], columns[later])]


def _below(name: str) -> str:
    return name.partition(".")[2]


def _comparable(column: Column, later: Column) -> bool:
    if column.pooled or later.pooled:
        return column.field == later.field
    return column.shape == later.shape and column.size > 0
