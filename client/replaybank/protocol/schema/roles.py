"""Which fields hold the reward, the episode flags and the next observation."""

from collections.abc import Mapping
from typing import Any

from ..errors import InvalidRequest
from .schema import Schema
from .usual_names import is_inside_subtree, present_twin, spelled, usual_role, usual_word


class Roles:
    """A role that is `given` has that field, or with None no field. Any other goes by the usual names."""

    def __init__(self, given: Mapping[str, Any] | None, schema: Schema) -> None:
        self.given = dict(given or {})
        self.schema = schema

    def check(self) -> None:
        """Refuses a role that names no field."""
        for role in self.given:
            for name in self._given_names(role):
                if not self.schema.under(name):
                    raise InvalidRequest(
                        f"role '{role}' names '{name}', which is not among the fields {', '.join(self.schema.fields)}"
                    )

    def fields(self, role: str) -> list[str]:
        if role in self.given:
            return [field for name in self._given_names(role) for field in self.schema.under(name)]
        if role == "next":
            return self._usual_next_fields()
        taken = {field for other in self.given if other != "next" for field in self.fields(other)}
        found = [name for name in self.schema.fields if usual_role(name) == role and name not in taken]
        return [name for name in found if not _yields(role, name, found)]

    def name(self, role: str) -> str:
        """Of the field or subtree for a role that has only one. Where that is unclear, the role's own name."""
        if self.given.get(role):
            return self.given[role]
        found = self.fields(role)
        return found[0] if len(found) == 1 and not is_inside_subtree(found[0]) else role

    def require(self, role: str, purpose: str) -> str:
        schema, name = self.schema, self.name(role)
        if name in schema.columns and schema.columns[name].pooled:
            raise InvalidRequest(f"{purpose} needs '{name}' to have the same, small shape in every row")
        if name in schema.fields:
            return name
        if schema.under(name):
            raise InvalidRequest(f"{purpose} needs '{name}' as one array: stack the agents' values along an axis")
        raise InvalidRequest(
            f"{purpose} needs a '{name}' field: add it, or create the buffer with roles={{'{role}': 'its name'}}"
        )

    def require_next(self, purpose: str) -> list[str]:
        """The next-step fields, of which one must be more than a flag or the reward."""
        fields = self.fields("next")
        if "next" in self.given:
            return fields
        if not any(usual_role(name) in (None, "obs") for name in fields):
            raise InvalidRequest(
                f"{purpose} needs a field such as 'next_obs': add it, or create the buffer with "
                "roles={'next': [names]}"
            )
        twins = set(map(present_twin, fields))
        for name in self.fields("obs"):
            if spelled(name) not in twins and self.schema.under(second := f"{usual_word(name)}2"):
                raise InvalidRequest(
                    f"{purpose} cannot tell whether '{second}' is the next '{usual_word(name)}': create the buffer "
                    "with roles={'next': [names]}"
                )
        return fields

    def _usual_next_fields(self) -> list[str]:
        """`is_prime` is none, so a name that does not begin with `next` needs its twin beside it."""
        spellings = set(map(spelled, self.schema.fields))
        twins = {name: twin for name in self.schema.fields if (twin := present_twin(name))}
        return [name for name, twin in twins.items() if spelled(name).startswith("next") or twin in spellings]

    def _given_names(self, role: str) -> list[str]:
        names = self.given[role]
        if names is None:
            return []
        return [names] if isinstance(names, str) else names


def with_float_reward(schema: Schema, given: Mapping[str, Any] | None) -> Schema:
    """A first reward of 0 must not make the field an integer."""
    return schema.with_float_reward(Roles(given, schema).name("reward"))


def first_schema(tree: Any, given: Mapping[str, Any] | None, *, batched: bool) -> Schema:
    return with_float_reward(Schema.infer(tree, batched=batched), given)


def _yields(role: str, name: str, rivals: list[str]) -> bool:
    """Whether `name` leaves the role to another field, because it does not describe the step itself."""
    twin = present_twin(name)
    if role in ("obs", "first", "episode"):  # These describe where the step starts.
        return twin is not None
    if twin is None:  # As in TorchRL, the step's outcome is `next.done` and not `done`.
        return f"next.{name}" in rivals
    # Beside a field with the role's own name, `next_reward` or `next_terminated` is the following step's.
    return not name.startswith("next.") and twin in ("reward", "terminated", "truncated") and twin in rivals
