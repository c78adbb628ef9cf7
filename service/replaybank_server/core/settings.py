"""What `create` decides about a buffer."""

from typing import Annotated, Any, Literal, Self

from annotated_types import Interval, MaxLen, MinLen
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator, with_config
from pydantic.json_schema import SkipJsonSchema
from typing_extensions import TypedDict

from replaybank.protocol.errors import Conflict
from replaybank.protocol.limits import MAX_ALPHA, MAX_CAPACITY, MAX_FIELDS, MAX_PRIORITY, MAX_SHARDS, parse_size

# No `Field` in an alias: before 2.11.5, pydantic lets one use's default leak into all the others.
Count = Annotated[int, Interval(ge=1, le=MAX_CAPACITY)]

_FIXED = ("kind", "sequences", "durable", "shard")  # Resuming may change any other.
_SLACK_STEPS = 100


def _listed(names: Any) -> Any:
    return [names] if isinstance(names, str) else names


def _parsed_size(size: Any) -> Any:
    return parse_size(size) if isinstance(size, str) else size


ShardCount = Annotated[int, Interval(ge=0, le=MAX_SHARDS)]
Size = Annotated[int, Interval(ge=1, lt=2**62), BeforeValidator(_parsed_size)]
Names = Annotated[list[str], MaxLen(MAX_FIELDS), BeforeValidator(_listed)]


@with_config(ConfigDict(extra="forbid"))
class RoleNames(TypedDict, total=False):
    reward: str
    terminated: str | None
    truncated: str | None
    done: str | None
    continues: str | None
    first: str | None
    episode: str | None
    obs: str | None
    action: str
    version: str
    next: Annotated[Names, MinLen(1)]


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
    kind: Literal["circular", "prioritized", "queue"] = "circular"
    alpha: float = Field(0.6, ge=0, le=MAX_ALPHA, description="A row's mass is (priority + eps) ** alpha.")
    eps: float = Field(1e-6, ge=0, le=MAX_PRIORITY)
    min_size: Count | None = Field(None, description="Rows needed before sampling. Default: the batch size.")
    roles: RoleNames | None = Field(None, description="A role's field where its name does not tell, or null.")
    sequences: Sequences | None = None
    max_bytes: Size | None = Field(None, description="Past it the oldest rows are evicted. Also as text, like '2GB'.")
    samples_per_insert: float | None = Field(None, ge=1e-9, le=1e9, description="Sampled steps per appended step.")
    slack: float | None = Field(None, ge=0, le=1e15, description="Sampled steps by which either side may be ahead.")
    durable: bool = Field(True, description="Whether rows outlive the server. The settings always do.")
    seed: int | None = Field(None, ge=0, lt=2**64)
    shard: SkipJsonSchema[tuple[ShardCount, ShardCount] | None] = None  # This one's number, and how many there are.

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if self.min_size is not None and self.min_size > self.capacity and not self.shard:
            raise ValueError(f"min_size {self.min_size} is above the capacity {self.capacity}, so it is never reached")
        if self.sequences and self.sequences.length > self.capacity:
            raise ValueError(f"a window of {self.sequences.length} steps does not fit the capacity {self.capacity}")
        if not self.has_priorities:
            self._refuse(("alpha", "eps"), "applies only to kind='prioritized'")
        if self.kind == "queue":
            self._refuse(("sequences", "samples_per_insert", "seed"), "does not apply to a queue")
        if self.samples_per_insert is None:
            self._refuse(("slack",), "needs samples_per_insert")
        if self.shard and (self.kind == "queue" or self.samples_per_insert or self.shard[0] >= self.shard[1]):
            raise ValueError("queues and samples_per_insert need a single server, not shards")
        return self

    @property
    def window_length(self) -> int:
        return self.sequences.length if self.sequences else 1

    @property
    def pads_windows(self) -> bool:
        return self.sequences is not None and self.sequences.episodes == "pad"

    @property
    def slack_in_force(self) -> float:
        return _SLACK_STEPS * max(self.samples_per_insert or 1, 1) if self.slack is None else self.slack

    @property
    def has_priorities(self) -> bool:
        return self.kind == "prioritized"

    def rows_needed_for(self, batch_size: int) -> int:
        return self.min_size or min(batch_size, self.capacity)

    def describe_lack(self, present: int, needed: int) -> str:
        return f"it has {present} of {needed} {'windows' if self.sequences else 'rows'}"

    def _refuse(self, names: tuple[str, ...], why: str) -> None:
        for name in names:
            if getattr(self, name) != Settings.model_fields[name].default:
                raise ValueError(f"{name} {why}")

    def describe(self) -> dict[str, Any]:
        return self.model_dump(include=set(Settings.model_fields))

    def require_resumable_as(self, other: "Settings", name: str) -> None:
        asked = other.describe()
        for key, value in self.describe().items():
            if key in _FIXED and asked[key] != value:
                raise Conflict(
                    f"buffer '{name}' has {key}={value!r}, not {asked[key]!r}; if_exists='replace' would drop its rows"
                )
