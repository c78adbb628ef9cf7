"""What every format gives to an import."""

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..protocol.arrays import Array
from ..protocol.errors import InvalidRequest
from ..protocol.schema.schema import Schema

PART_BYTES = 2**23
_PART_ROWS = 2**16
# In an export, the bits of a stream's number from here up to the next constant name the shard that held it.
SHARD_SHIFT, GAP_SHIFT = 32, 40


class Part(NamedTuple):
    """Consecutive rows, few enough to hold in memory."""

    values: dict[str, Any]  # By field name.
    streams: Array  # One number for each linked run of rows, and 0 for none.
    priorities: Array | None = None  # NaN for none.


@dataclass
class Source:
    """An open dataset. `parts` starts from the first row at each call."""

    parts: Callable[[], Iterator[Part]]
    schema: Schema | None
    rows: int  # As the file states it. `parts` may leave some out.
    settings: dict[str, Any] = field(default_factory=dict)
    max_priority: float | None = None
    shards: int = 0  # How many servers it was exported from. With 0 each run is an episode, and may join the next.
    unused: list[str] = field(default_factory=list)  # Arrays that are not per row.


def rows_per_part(row_bytes: int) -> int:
    return min(max(PART_BYTES // max(row_bytes, 1), 1), _PART_ROWS)


def import_extra(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(error, purpose) from None


def missing_extra(error: ImportError, purpose: str) -> InvalidRequest:
    return InvalidRequest(f"{purpose} needs a package that is missing ({error}): pip install 'replaybank[datasets]'")
