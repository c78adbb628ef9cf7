"""What `create` decides about a buffer."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator, with_config
from typing_extensions import TypedDict

from replaybank.protocol.errors import Conflict
from replaybank.protocol.limits import MAX_ALPHA, MAX_CAPACITY, MAX_FIELDS, MAX_PRIORITY, parse_size

Count = Annotated[int, Field(ge=1, le=MAX_CAPACITY)]

# These may change on resume. The rest is the layout.
_TUNING = ("alpha", "eps", "min_size", "seed")


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


def _parsed_size(size: Any) -> Any:
    return parse_size(size) if isinstance(size, str) else size


Size = Annotated[int, BeforeValidator(_parsed_size), Field(ge=1, lt=2**62)]
Names = Annotated[list[str], BeforeValidator(_listed), Field(max_length=MAX_FIELDS)]


@with_config(ConfigDict(extra="forbid"))
class RoleNames(TypedDict, total=False):
    reward: str
    terminated: str
    truncated: str
    action: str
    next: Annotated[Names, Field(min_length=1)]


class _Frozen(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Sequences(_Frozen):
    length: Count
    stride: Count = 1
    episodes: Literal["pad", "within", "across"] = "pad"
    first_only: Names = []

    @model_validator(mode="after")
    def _reach_every_step(self) -> Self:
        if self.episodes == "within" and self.stride != 1:
            raise ValueError("episodes='within' needs stride 1, or an episode's last steps would be in no window")
        if self.stride > self.length:
            raise ValueError(f"stride {self.stride} is above the length {self.length}, so steps would be in no window")
        return self


class Settings(_Frozen):
    capacity: Count = Field(description="Rows held. Past it the oldest are evicted.")
    kind: Literal["circular", "prioritized"] = "circular"
    alpha: float = Field(0.6, ge=0, le=MAX_ALPHA, description="A row's mass is (priority + eps) ** alpha.")
    eps: float = Field(1e-6, ge=0, le=MAX_PRIORITY)
    min_size: Count | None = Field(None, description="Rows needed before sampling. Default: the batch size.")
    roles: RoleNames | None = Field(None, description="The field that plays each role, if it has another name.")
    sequences: Sequences | None = None
    max_bytes: Size | None = Field(None, description="Past it the oldest rows are evicted. Also as text, like '2GB'.")
    seed: int | None = Field(None, ge=0, lt=2**64)

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if self.min_size is not None and self.min_size > self.capacity:
            raise ValueError(f"min_size {self.min_size} is above the capacity {self.capacity}, so it is never reached")
        if self.sequences and self.sequences.length > self.capacity:
            raise ValueError(f"a window of {self.sequences.length} steps does not fit the capacity {self.capacity}")
        if self.kind != "prioritized":
            self._refuse(("alpha", "eps"), "applies only to kind='prioritized'")
        return self

    @property
    def weighted(self) -> bool:
        """Whether draws need a sum tree: for priorities, or because not every row is drawable."""
        return self.kind == "prioritized" or self.sequences is not None

    @property
    def mass_rule(self) -> tuple[float, float]:
        return (self.alpha, self.eps) if self.kind == "prioritized" else (0.0, 0.0)

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(self, name) != Settings.model_fields[name].default:
                raise ValueError(f"{name} {why}")

    def describe(self) -> dict[str, Any]:
        return self.model_dump(include=set(Settings.model_fields))

    def require_same_layout(self, other: "Settings", name: str) -> None:
        asked = other.describe()
        for key, value in self.describe().items():
            if key not in _TUNING and asked[key] != value:
                raise Conflict(
                    f"buffer '{name}' has {key}={value!r}, not {asked[key]!r}; if_exists='replace' would drop its rows"
                )
