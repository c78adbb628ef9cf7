"""What a row's flags say: whether its episode is over, for whom, and whether its value is bootstrapped."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..errors import InvalidRequest
from .roles import Roles
from .usual_names import (
    FLAG_IF_BOOLEAN,
    FLAG_ONLY_IF_BOOLEAN,
    MASKS,
    is_inside_subtree,
    present_twin,
    spelled,
    usual_role,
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


def any_set(flags: Sequence[Flag], columns: Columns) -> Array:
    """For each row and agent. There must be a flag."""
    is_set = flags[0].read(columns)
    for flag in flags[1:]:
        is_set = is_set | flag.read(columns)
    return is_set


class Terminal(NamedTuple):
    """The flag that ends bootstrapping, and those that show it was only a time limit.

    A discount or mask that `is_guessed` must prove to be one: it is 0 or 1, and 0 only where the `witnesses` are set.
    """

    flag: Flag
    time_limits: Sequence[Flag] = ()
    is_guessed: bool = False
    witnesses: Sequence[Flag] = ()

    def read(self, columns: Columns) -> Array:
        is_set = self.flag.read(columns)
        if self.is_guessed:
            self._check_guess(is_set, columns)
        if self.time_limits:
            return is_set & ~any_set(self.time_limits, columns)
        return is_set

    def _check_guess(self, is_set: Array, columns: Columns) -> None:
        name = self.flag.name
        if np.count_nonzero(is_set) + np.count_nonzero(columns(name) == 1) < is_set.size:
            fault = "holds values other than 0 and 1"
        elif self.witnesses and (is_set & ~any_set(self.witnesses, columns)).any():
            fault = f"is 0 where '{self.witnesses[0].name}' is not set"
        else:
            return
        raise InvalidRequest(
            f"gamma needs to know where nothing is bootstrapped, but '{name}' {fault}. If that is where it is 0, "
            f"create the buffer with roles={{'continues': '{name}'}}; otherwise store a 'terminated' field"
        )


class Flags:
    """Making one refuses nothing. A call that depends on an unclear field is refused.

    `ends` end an episode once they are set for every agent. `stops`, which include them, stop an n-step return
    when set for any. `starts` mark an episode's first step.
    """

    def __init__(self, roles: Roles) -> None:
        self._roles = roles
        self.agents = 1
        self._of: dict[str, list[Flag]] = {role: [] for role in _ROLES}
        self._doubts: dict[str, str] = {}  # For a role that is unclear, why, and what to do.
        # Gymnasium's pair tells every end, so beside it a name must be plain to count.
        self._has_pair = all(roles.given.get(role, role) in roles.schema.fields for role in ("terminated", "truncated"))
        for role in _ROLES:
            for name in roles.fields(role):
                self._consider(role, name)
            self._doubt_twins(role)
        of = self._of
        self.starts = of["first"]
        self.stops = of["terminated"] + of["truncated"] + of["done"] + of["continues"]
        # Beside better flags, `done` or a discount of 0 may be a lost life, after which the episode goes on.
        self.ends = of["terminated"] + of["truncated"]
        if not (of["terminated"] and of["truncated"]) or roles.given.get("done"):
            self.ends += of["done"]
        if not (of["terminated"] or of["done"] or self.starts):
            self.ends += of["continues"]
        schema = roles.schema
        self.floats = [
            flag.name for flag in self.stops if schema.fields[flag.name].dtype.kind == "f" and not flag.is_set_at_zero
        ]

    def read_ends(self, columns: Columns, rows: int) -> tuple[Array, Array]:
        """For each row and agent, whether any of `ends` is set; and for each row, whether any of `stops` is."""
        ended = any_set(self.ends, columns) if self.ends else np.zeros((rows, 1), bool)
        stopped = ended if self.stops == self.ends else any_set(self.stops, columns)
        return ended, np.asarray(stopped.any(axis=1))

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
        return self.ends

    def terminal(self, purpose: str) -> Terminal:
        roles, of = self._roles, self._of
        for role in ("terminated", "continues"):
            if roles.given.get(role):
                roles.require(role, purpose)
                if of[role]:
                    return Terminal(of[role][0])
        if Flag("terminated") in of["terminated"]:
            return Terminal(Flag("terminated"))
        if roles.given.get("done") and of["done"] and of["truncated"]:
            return Terminal(of["done"][0], time_limits=of["truncated"])
        # Beside `masks`, `terminals` may be where a trajectory was cut off.
        for role in ("terminated", "continues"):
            if role in self._doubts:
                raise InvalidRequest(f"{purpose} {self._doubts[role]}")
        if len(of["terminated"]) == 1:
            return Terminal(of["terminated"][0])
        if len(of["continues"]) == 1 and not of["terminated"] and not of["truncated"]:
            return Terminal(of["continues"][0], is_guessed=True, witnesses=of["done"])
        raise self._no_terminal(purpose)

    def _no_terminal(self, purpose: str) -> InvalidRequest:
        of = self._of
        role = "continues" if of["continues"] else "done"
        if of["terminated"] or not of[role]:
            return InvalidRequest(
                f"{purpose} needs one 'terminated' field: add it, or create the buffer with "
                "roles={'terminated': 'its name'}"
            )
        name = of[role][0].name
        if_never = "terminated" if role == "done" else "continues"
        also = "" if of["truncated"] else "store a 'truncated' field too and "
        return InvalidRequest(
            f"{purpose} cannot tell whether '{name}' also marks time limits, which must still bootstrap. If it never "
            f"does, create the buffer with roles={{'{if_never}': '{name}'}}; otherwise {also}use "
            f"roles={{'done': '{name}'}}"
        )

    def _consider(self, role: str, name: str) -> None:
        roles, word = self._roles, usual_word(name)
        column, is_given = roles.schema.columns[name], role in roles.given
        size = 0 if column.pooled else math.prod(column.shape)
        is_one_array = name == roles.given[role] if is_given else not is_inside_subtree(name)
        if not is_given and self._is_something_else(role, name, size if is_one_array else 0):
            return
        if not is_given and word in MASKS | FLAG_IF_BOOLEAN and not self._is_surely_a_flag(word, column.dtype):
            self._doubts[role] = (
                f"cannot tell whether '{name}' is an episode flag. If it is, create the buffer with "
                f"roles={{'{role}': '{name}'}}, and if not with roles={{'{role}': None}}"
            )
        elif is_one_array and (size == 1 or (size > 1 and self.agents in (1, size))):
            self.agents = max(self.agents, size)
            # Brax's `discount` is 0 at every end, so it can be a `done`.
            is_inverse = role == "continues" or (role == "done" and usual_role(name) == "continues")
            self._of[role].append(Flag(name, is_set_at_zero=is_inverse or word == "step_type"))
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

    def _is_something_else(self, role: str, name: str, size: int) -> bool:
        """Whether a field has a usual name only by chance."""
        word, is_boolean = usual_word(name), self._roles.schema.fields[name].dtype.kind == "b"
        if word in FLAG_ONLY_IF_BOOLEAN or (self._has_pair and (word in FLAG_IF_BOOLEAN or word == "step_type")):
            return not is_boolean or size not in (1, self.agents)
        if word in MASKS | FLAG_IF_BOOLEAN or (role == "continues" and self._of["terminated"]):
            is_given_as_next = "next" in self._roles.given and name in self._roles.fields("next")
            return is_given_as_next or size not in (1, self.agents)
        return False

    def _is_surely_a_flag(self, word: str, dtype: np.dtype[np.generic]) -> bool:
        if word in MASKS:  # Only the pair of names that jaxrl and its descendants use.
            others = [flag.name for flags in self._of.values() for flag in flags]
            return word == "masks" and any(usual_word(name).startswith("dones") for name in others)
        return dtype.kind == "b"
