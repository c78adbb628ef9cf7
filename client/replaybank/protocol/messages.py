"""The messages between client and server. The server checks requests against these very types.

A field's text is what /docs shows for it. A field without one is only for our own client.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired, Required

from annotated_types import Interval, MaxLen
from typing_extensions import TypedDict  # The one that pydantic can read before Python 3.12.

from .arrays import Array
from .limits import MAX_BATCH_ROWS, MAX_FIELDS, MAX_PRIORITY, MAX_READERS

Int64 = Annotated[int, Interval(ge=-(2**63), lt=2**63)]
Natural = Annotated[int, Interval(ge=0, lt=2**63)]
RowCount = Annotated[int, Interval(ge=1, le=MAX_BATCH_ROWS)]
Seconds = Annotated[float, Interval(ge=0, le=1e9)]
Version = Annotated[int, Interval(ge=0, lt=2**53)]
Info = dict[str, Any]  # A buffer's settings and figures, as docs/api.md lists them.
_SEEN_IN = "That of the batch. After a restore, the ids of the rows that were undone then count as stale."


class Message(TypedDict):
    pass


class Waiting(Message, total=False):
    timeout: Annotated[Seconds | None, "How long to wait. Default: without limit, or for a name not at all."]
    waited: Seconds  # In this call's earlier requests.


class Once(Message, total=False):
    nonce: Annotated[Annotated[str, MaxLen(64)] | None, "Random text that makes a repeated request harmless."]


class Find(Waiting, total=False):
    fields: Annotated[Annotated[list[str], MaxLen(MAX_FIELDS)] | str, "Small fields to add to the episode statistics."]
    brief: Annotated[bool, "Leave the episode statistics out."]


class Rename(Once, total=False):
    to: Required[Annotated[str, "The new name."]]
    replace: Annotated[bool, "Whether a buffer that has that name is deleted."]
    check_only: bool  # Every shard is asked whether it would, before any does.


class Labelled(Once, total=False):
    label: Required[Annotated[str, "The snapshot's. It is spelled like a buffer's name."]]


class TakeSnapshot(Labelled, total=False):
    replace: Annotated[bool, "Whether a snapshot that has this label is dropped."]
    taken_as: str  # It was taken already, under this label. Shards replace theirs only once all have a new one.


class Restore(Labelled, total=False):
    into: Annotated[str | None, "A free name for the restored buffer. Default: it replaces this one."]
    check_only: bool


class Clear(Once, total=False):
    writer: Int64  # With `sequence`, in place of a nonce: the server then remembers one entry for all our calls.
    sequence: Natural


class Append(Waiting, total=False):
    rows: Annotated[Any, "By dotted field name, an array with one leading axis of rows."]
    priorities: Annotated[Any, "One for each row."]
    stream: Annotated[str | list[str] | None, "The stream that the rows continue, or one for each row."]
    cut: Annotated[list[bool] | None, "For each row, whether steps of its stream are missing before it."]
    writer: Annotated[Int64, "A random number, with `sequence`: a repeated append stores nothing twice."]
    sequence: Annotated[Natural, "Rises with each of the writer's appends."]
    packed: dict[str, Any] | None  # A chunk, in place of the four fields above.
    exact: bool  # The packed schema was learned from the server, and must still be its.
    exported: bool  # A server held these rows before, perhaps with NaN in a flag.
    counts_rows: bool  # `sequence` counts the writer's rows, so appends may overlap.
    ended: Any  # The keys of the streams that stop after these rows.


class PriorityUpdate(Message):
    ids: Annotated[Any, "The rows' ids."]
    priorities: Annotated[Any, "One for each id."]
    order: NotRequired[tuple[Int64, Int64] | None]  # A learner's number, and this update's.
    generation: NotRequired[Annotated[Int64 | None, _SEEN_IN]]


class Overwrite(Message, total=False):
    ids: Required[Annotated[Any, "The rows' ids."]]
    rows: Annotated[Any, "By dotted field name, the new values."]
    generation: Annotated[Int64 | None, _SEEN_IN]
    packed: dict[str, Any] | None


class SampleOptions(Message, total=False):
    """What `sample` and `batches` take, in Python and over HTTP. Selectors and readers act on them."""

    n_step: Annotated[RowCount, "How many steps a return sums. Default: 1."]
    gamma: Annotated[Annotated[float, Interval(ge=0, le=1)] | None, "Adds `discounts`. Needed with `n_step`."]
    min_version: Annotated[Int64 | None, "Rows whose `version` is lower are passed over."]


class Sample(SampleOptions, Waiting, total=False):
    batch_size: Required[Annotated[RowCount, "Rows, or windows."]]
    update: Annotated[PriorityUpdate | None, "Applied first, before any wait."]
    reader: Annotated[Int64, "A random number, with `sequence`: a batch that is lost can be taken back."]
    sequence: Annotated[Natural, "Repeat a number for a batch that was lost. The next one acknowledges it."]
    in_flight: Annotated[Natural, "How many earlier batches are on their way, and not acknowledged yet."]
    closes: Annotated[list[tuple[Int64, Natural]], MaxLen(MAX_READERS)]  # Readers to close first, each with a sequence.


class Share(Sample):
    """A shard's part of a batch. `max_priority` is the largest on any shard, when this one had that `generation`."""

    count: Annotated[int, Interval(ge=0, le=MAX_BATCH_ROWS)]
    max_priority: Annotated[float, Interval(ge=0, le=MAX_PRIORITY)]
    generation: Int64 | None


class Acknowledge(Message):
    reader: Annotated[Int64, "The number that was sent with each sample."]
    sequence: Annotated[Natural, "The last batch that the reader is done with."]
    revocable: NotRequired[bool]  # The reader stays open, and for a moment may still give that batch back.


class Reading(Message, total=False):
    details: Annotated[bool, "Adds `priorities` and `streams`: a number that linked rows share."]


class Get(Reading):
    ids: Annotated[Any, "The rows' ids."]


class At(Reading, total=False):
    positions: Annotated[Any, "The oldest row is 0 and the newest -1."]
    slice: Annotated[tuple[Int64 | None, Int64 | None, Int64 | None] | None, "Start, stop and step."]


class Publish(Once, total=False):
    tree: Required[Annotated[Any, "Nested maps and lists of arrays and plain values."]]
    version: Annotated[Version, "The least version to give it."]


class Renumber(Message):
    version: Annotated[Version, "The least version that the latest parameters are to have."]


class Fetch(Message, total=False):
    newer_than: Annotated[Int64, "The version that the caller has."]


class Appended(TypedDict):
    first_id: int
    count: int
    schema: NotRequired[bytes | None]


class Applied(TypedDict):
    applied: int
    stale: int


class Blocks(TypedDict):
    """The blocks of one group of columns. `index` holds the sizes of values, or the keys of compressed frames.

    `in_place` has a frame for each number in the columns, in their order. Only those whose number is not 0 still have
    to be taken from `data`. `in_files` stands for it, with a FRAME_IN_FILE for each frame of `frame_bytes`.
    """

    coding: Literal["values", "raw", "lz4"]
    data: Array
    index: Array
    in_place: NotRequired[Array]
    in_files: NotRequired[Array]
    frame_bytes: NotRequired[int]


class Delivery(TypedDict, total=False):
    """About blocks that were not read before the reply began."""

    fault: Array  # Text, or zeros if every block was sound. It ends the body.
    folder: bytes  # Where the files of `in_files` are.
    proof_in: bytes  # A client that can see this directory may ask for `in_files`.


class Rows(TypedDict):
    """`per_row` holds `ids`, and whatever else has an entry for each row. `schema` is None before the first append."""

    schema: bytes | None
    columns: Array
    blocks: list[Any]  # Blocks. Inside the server, until they are read, where they lie.
    per_row: dict[str, Array]
    length: NotRequired[int]  # Of each window.
    first_only: NotRequired[Sequence[str]]
    reward: NotRequired[str]  # The field that `discounts` is shaped like.
    generation: NotRequired[int]
    least_probability: NotRequired[float]
    drawable: NotRequired[int]
    leased: NotRequired[bool]  # They are a queue's, and go back unless they are acknowledged.
    delivery: NotRequired[Delivery]
    body_bytes: NotRequired[int]  # The client puts this in the place of `delivery`.


class ShardReport(TypedDict):
    """What a client needs to split its batches over shards, and this shard's rows if it was asked for any."""

    generation: int
    mass: float
    least_mass: float
    drawable: int
    full: bool
    max_priority: float
    rows: Rows | None


class Fetched(TypedDict):
    version: int
    tree: NotRequired[Any]
    nonce: NotRequired[str | None]  # It tells two versions with one number apart.
