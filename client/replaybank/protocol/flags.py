"""What a row's flags say: whether its episode is over, for whom, and whether its value is bootstrapped."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .arrays import Array
from .errors import InvalidRequest
from .roles import Roles
from .usual_names import (
    FLAG_IF_BOOLEAN,
    FLAG_ONLY_IF_BOOLEAN,
    MASKS,
    is_inside_subtree,
    present_twin,
    spelled,
    usual_word,
)

_ROLES = ("terminated", "truncated", "done", "continues", "first")

# Gives a field's values by name, with one leading axis of rows.
Columns = Callable[[str], Array]


class Flag(NamedTuple):
    name: str
    is_set_at_zero: bool = False

    def read(self, columns: Columns) -> Array:
        """Booleans of shape `[rows, agents]`, or `[rows, 1]` where the agents share it."""
        values = columns(self.name)
        is_set = values == 0 if self.is_set_at_zero else values.astype(bool, copy=False)
        return is_set.reshape(len(values), math.prod(values.shape[1:]))


def any_set(flags: list[Flag], columns: Columns) -> Array:
    """For each row and agent. There must be a flag."""
    is_set = flags[0].read(columns)
    for flag in flags[1:]:
        is_set = is_set | flag.read(columns)
    return is_set


class Terminal(NamedTuple):
    """The flag that ends bootstrapping, and those that show it was only a time limit."""

    flag: Flag
    time_limits: list[Flag]

    def read(self, columns: Columns) -> Array:
        is_set = self.flag.read(columns)
        if self.time_limits:
            return is_set & ~any_set(self.time_limits, columns)
        return is_set


class Flags:
    """Making one refuses nothing, so any rows can be stored. A call that depends on an unclear field is refused.

    `ends` end an episode once they are set for every agent. `stops`, which include them, stop an n-step return
    when set for any. `starts` mark an episode's first step.
    """

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self.agents = 1
        self._of: dict[str, list[Flag]] = {role: [] for role in _ROLES}
        self._doubts: dict[str, str] = {}  # For a role that is unclear, why, and what to do.
        for role in _ROLES:
            for name in roles.fields(role):
                self._consider(role, name)
            self._doubt_twins(role)
        of = self._of
        self.stops = of["terminated"] + of["truncated"] + of["done"] + of["continues"]
        # Beside a proper flag, a discount of 0 may be a lost life or a reached goal, after which the episode goes on.
        self.ends = of["terminated"] + of["truncated"] + of["done"] if of["terminated"] or of["done"] else self.stops
        self.starts = of["first"]
        schema = roles.schema
        self.floats = [
            flag.name for flag in self.stops if schema.fields[flag.name].dtype.kind == "f" and not flag.is_set_at_zero
        ]

    def refuse_nan(self, columns: Columns) -> None:
        for name in self.floats:
            if np.isnan(columns(name)).any():
                raise InvalidRequest(f"field '{name}' holds NaN, but an episode flag is true or false")

    def require_ends(self, purpose: str) -> None:
        if not self.ends:
            self._roles.require("terminated", purpose)
            self.require_clear(purpose)
            raise InvalidRequest(f"{purpose} needs a field that ends episodes: leave 'terminated' out of the roles")

    def require_clear(self, purpose: str, *, but_for: str | None = None) -> None:
        """Refuses a field that may be a flag, unless it would have the role `but_for`."""
        for role, doubt in self._doubts.items():
            if role != but_for:
                raise InvalidRequest(f"{purpose} {doubt}")

    def before_fillers(self, purpose: str) -> list[Flag]:
        """The flags after which a next-step autoreset makes a filler row."""
        self.require_ends(purpose)
        self.require_clear(purpose, but_for="continues")
        if self._of["terminated"] and self._of["truncated"]:  # Gymnasium's pair. Any other flag resets nothing.
            return self._of["terminated"] + self._of["truncated"]
        return self.ends

    def terminal(self, purpose: str) -> Terminal:
        roles, of = self._roles, self._of
        for role in ("terminated", "continues"):
            if roles.given.get(role):
                roles.require(role, purpose)
                if of[role]:
                    return Terminal(of[role][0], [])
        if Flag("terminated") in of["terminated"]:
            return Terminal(Flag("terminated"), [])
        # Beside `masks`, `terminals` may be where a trajectory was cut off.
        for role in ("terminated", "continues"):
            if role in self._doubts:
                raise InvalidRequest(f"{purpose} {self._doubts[role]}")
        for role in ("terminated", "continues"):
            if len(of[role]) == 1:
                return Terminal(of[role][0], [])
        if roles.given.get("done") and of["done"] and of["truncated"]:
            return Terminal(of["done"][0], of["truncated"])
        if of["done"] and not of["terminated"]:
            name = of["done"][0].name
            raise InvalidRequest(
                f"{purpose} cannot tell whether '{name}' is also set at a time limit, which must still bootstrap. "
                f"If it never is, create the buffer with roles={{'terminated': '{name}'}}; otherwise store a "
                f"'truncated' field too, with roles={{'done': '{name}'}}"
            )
        raise InvalidRequest(
            f"{purpose} needs one 'terminated' field: add it, or create the buffer with "
            "roles={'terminated': 'its name'}"
        )

    def _consider(self, role: str, name: str) -> None:
        roles, word = self._roles, usual_word(name)
        column, is_given = roles.schema.columns[name], role in roles.given
        size = 0 if column.pooled else math.prod(column.shape)
        is_one_array = name == roles.given[role] if is_given else not is_inside_subtree(name)
        if not is_given and word in MASKS | FLAG_IF_BOOLEAN | FLAG_ONLY_IF_BOOLEAN:
            if size not in (1, self.agents) or not is_one_array or self._is_given_as_next(name):
                return
            if not self._is_surely_a_flag(word, column.dtype):
                if word not in FLAG_ONLY_IF_BOOLEAN:
                    self._doubts[role] = (
                        f"cannot tell whether '{name}' is an episode flag. If it is, create the buffer with "
                        f"roles={{'{role}': '{name}'}}, and if not with roles={{'{role}': None}}"
                    )
                return
        if is_one_array and (size == 1 or (size > 1 and self.agents in (1, size))):
            self.agents = max(self.agents, size)
            self._of[role].append(Flag(name, is_set_at_zero=role == "continues" or word == "step_type"))
        elif is_given or not column.field.text:
            self._doubts[role] = (
                f"needs '{name}' as one array that holds one flag, or one for each agent: stack the agents' "
                f"values along an axis, or if it is no flag create the buffer with roles={{'{role}': None}}"
            )

    def _doubt_twins(self, role: str) -> None:
        """In CleanRL `next_done` is the step's outcome, and `done` the step before's. Elsewhere it is the reverse."""
        names = {spelled(flag.name): flag.name for flag in self._of[role]}
        for later in names.values():
            if name := names.get(present_twin(later) or ""):
                self._doubts[role] = (
                    f"cannot tell whether '{name}' or '{later}' says how a step ended: create the buffer with "
                    f"roles={{'{role}': 'its name'}}"
                )

    def _is_given_as_next(self, name: str) -> bool:
        return "next" in self._roles.given and name in self._roles.fields("next")

    def _is_surely_a_flag(self, word: str, dtype: np.dtype[np.generic]) -> bool:
        if word in MASKS:  # Only the pair of names that jaxrl and its descendants use.
            others = [flag.name for flags in self._of.values() for flag in flags]
            return word == "masks" and any(usual_word(name).startswith("dones") for name in others)
        return dtype.kind == "b"
