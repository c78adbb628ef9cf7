"""The requests, as pydantic checks them and /docs shows them."""

from typing import Annotated, Any, Literal

from annotated_types import Interval
from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema
from pydantic.json_schema import SkipJsonSchema

from replaybank.protocol.arrays import DTYPES
from replaybank.protocol.limits import MAX_BATCH_ROWS, MAX_PRIORITY

from ..core.settings import Names, Settings

_SHAPE = {"type": "array", "items": {"type": "integer", "minimum": 0}}
_TYPED = {
    "type": "object",
    "properties": {
        "dtype": {"enum": list(DTYPES)},
        "shape": _SHAPE,
        "data": {"description": "Little-endian bytes in C order (msgpack), or a list."},
    },
    "required": ["dtype", "shape", "data"],
}


def _array_of(kind: str) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": [{"type": "array", "items": {"type": kind}}, _TYPED]})


Integers = Annotated[Any, _array_of("integer")]
Numbers = Annotated[Any, _array_of("number")]
Rows = Annotated[
    Any,
    WithJsonSchema(
        {
            "type": "object",
            "description": "By dotted field name, an array with one leading axis of rows.",
            "additionalProperties": {"anyOf": [{"type": "array"}, _TYPED]},
            "examples": [{"obs": [[0.1, 0.2]], "reward": [1.0]}],
        }
    ),
]
Fields = Annotated[
    Any,
    WithJsonSchema(
        {
            "type": ["object", "null"],
            "description": "By dotted field name, one row's dtype and shape. Default: from the first append.",
            "additionalProperties": {
                "type": "object",
                "properties": {"dtype": {"enum": list(DTYPES)}, "shape": _SHAPE},
                "required": ["dtype"],
            },
        }
    ),
]
Int64 = Annotated[int, Interval(ge=-(2**63), lt=2**63)]
Seconds = Annotated[float, Interval(ge=0, le=1e9)]
Nonce = Annotated[str | None, Field(max_length=64, description="Random text that makes a repeated request harmless.")]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Waiting(Message):
    timeout: Seconds | None = Field(None, description="How long to wait. Default: without limit.")
    waited: SkipJsonSchema[Seconds] = 0.0


class Create(Settings):
    model_config = ConfigDict(json_schema_extra={"examples": [{"capacity": 1000, "kind": "prioritized"}]})

    if_exists: Literal["error", "resume", "replace"] = "error"
    fields: Fields = Field(None, alias="schema")
    nonce: Nonce = None


class Find(Waiting):
    timeout: Seconds = Field(0.0, description="How long to wait for the buffer to exist.")
    fields: Names = Field([], description="Small numeric fields to add to the episode statistics.")
    brief: bool = Field(False, description="Leave the episode statistics out.")


class Once(Message):
    nonce: Nonce = None


class Append(Waiting):
    rows: Rows = None
    priorities: Numbers = None
    stream: str | list[str] | None = Field(None, description="The stream that the rows continue, or one for each row.")
    cut: list[bool] | None = Field(None, description="For each row, whether steps of its stream are missing before it.")
    writer: Int64 = Field(0, description="A random number, with `sequence`: a repeated append stores nothing twice.")
    sequence: Int64 = Field(0, description="Rises with each of the writer's appends.")
    packed: SkipJsonSchema[dict[str, Any] | None] = None
    exact: SkipJsonSchema[bool] = False  # The packed schema was learned from the server, and must still be its.
    exported: SkipJsonSchema[bool] = False  # A server held these rows before, perhaps with NaN in a flag.
    counts_rows: SkipJsonSchema[bool] = False  # `sequence` counts the writer's rows, so appends may overlap.
    ended: SkipJsonSchema[Any] = None  # The keys of the streams that stop after these rows.


class PriorityUpdate(Message):
    ids: Integers
    priorities: Numbers
    order: SkipJsonSchema[tuple[Int64, Int64] | None] = None  # A learner's id, and this update's number.


class Overwrite(Message):
    ids: Integers
    rows: Rows = None
    packed: SkipJsonSchema[dict[str, Any] | None] = None


class Share(Message):
    count: int = Field(ge=0, le=MAX_BATCH_ROWS)
    max_priority: float = Field(ge=0, le=MAX_PRIORITY)


class Sample(Waiting):
    model_config = ConfigDict(json_schema_extra={"examples": [{"batch_size": 2, "timeout": 1}]})

    batch_size: int = Field(ge=1, le=MAX_BATCH_ROWS)
    n_step: int = Field(1, ge=1, le=MAX_BATCH_ROWS)
    gamma: float | None = Field(None, ge=0, le=1, description="Adds `discounts`. Needed when `n_step` is above 1.")
    update: PriorityUpdate | None = Field(None, description="Applied first, before any wait.")
    min_version: Int64 | None = Field(None, description="Rows whose `version` is lower are passed over.")
    reader: Int64 = Field(0, description="A random number, with `sequence`: a batch that is lost can be taken back.")
    sequence: Int64 = Field(0, description="Repeat a number for a batch that was lost. The next one acknowledges it.")
    ahead: Int64 = Field(0, ge=0, description="How many earlier batches are on their way, and not acknowledged yet.")
    share: SkipJsonSchema[Share | None] = None


class Acknowledge(Message):
    reader: Int64
    sequence: Int64 = Field(ge=0, description="The last batch that the reader is done with.")
    revocable: SkipJsonSchema[bool] = False  # The reader stays open, and for a moment may still give that batch back.


class Rename(Once):
    to: str
    replace: bool = Field(False, description="Whether a buffer that has that name is deleted.")


class Publish(Message):
    tree: Any = Field(description="Nested maps and lists of arrays and plain values.")
    version: int = Field(0, ge=0, lt=2**53, description="The least version to give it.")
    nonce: Nonce = None


class Renumber(Message):
    version: int = Field(ge=0, lt=2**53, description="The least version that the latest parameters are to have.")


class Fetch(Message):
    newer_than: Int64 = 0


class Reading(Message):
    details: bool = Field(False, description="Adds `priorities` and `streams`: a number for each linked run of rows.")


class Get(Reading):
    ids: Integers


class At(Reading):
    positions: Integers = None
    slice: tuple[Int64 | None, Int64 | None, Int64 | None] | None = Field(None, description="Start, stop and step.")
