"""What `create` decides about a buffer."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from replaybank.protocol.errors import Conflict
from replaybank.protocol.limits import MAX_ALPHA, MAX_CAPACITY, MAX_PRIORITY

Count = Annotated[int, Field(ge=1, le=MAX_CAPACITY)]

# These may change on resume. The rest is the layout.
_TUNING = ("alpha", "eps", "min_size", "seed")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    capacity: Count = Field(description="Rows held. Past it the oldest are evicted.")
    kind: Literal["circular", "prioritized"] = "circular"
    alpha: float = Field(0.6, ge=0, le=MAX_ALPHA, description="A row's mass is (priority + eps) ** alpha.")
    eps: float = Field(1e-6, ge=0, le=MAX_PRIORITY)
    min_size: Count | None = Field(None, description="Rows needed before sampling. Default: the batch size.")
    seed: int | None = Field(None, ge=0, lt=2**64)

    @model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        if self.min_size is not None and self.min_size > self.capacity:
            raise ValueError(f"min_size {self.min_size} is above the capacity {self.capacity}, so it is never reached")
        if self.kind != "prioritized":
            self._refuse(("alpha", "eps"), "applies only to kind='prioritized'")
        return self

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
