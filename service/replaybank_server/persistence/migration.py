"""Records of storage format 1, as those of today's.

No file is rewritten, so nothing can be lost on the way. The next change opens a segment in today's format. Appends and
checkpoints are laid out alike in both, but in format 1 a chunk carries its blocks, which recovery copies into files.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.protocol import wire
from replaybank.protocol.arrays import NO_NUMBERS
from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.messages import Blocks, Rows
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.rows.replies import decode_rows
from replaybank.protocol.schema.schema import Schema, decode_schema

from ..core.receipts import RequestId
from ..core.tables.queue import QueueTable
from ..core.tables.table import State, Table
from .files.records import Kind


def upgrade(kind: int, message: State, table: Table | None) -> tuple[int, State]:
    """`table` is the buffer's, with all earlier records applied."""
    match kind:
        case Kind.START:
            identity = _identity(message["content"]["identity"])
            state = message["content"]["state"]
            return kind, {"content": {"identity": identity, "state": state and _state(state, identity["base"])}}
        case Kind.SETTINGS:
            return kind, _identity(message)
        case Kind.TALLY:
            return kind, _tally(message)
        case Kind.CLEAR:
            return kind, {"request": RequestId(message["request"], 1)}
        case Kind.OVERWRITE if table:
            counted = {"overwritten": table.counted["overwritten"] + int(np.count_nonzero(message["ids"] >= 0))}
            return kind, message | {"packed": _chunk(message["packed"]), "counted": counted}
        case Kind.ROWS:
            if message["finished"] is None:
                message["finished"] = np.ones(len(message["packed"]["rows"]), bool)
            return kind, message | {"packed": _chunk(message["packed"])}
        case Kind.TAKE:
            return _take(message, table)
        case Kind.ACKNOWLEDGE:
            how = "closing" if message["closing"] else "done"
            return kind, {"learner": message["reader"], "sequence": message["sequence"], "how": how}
    return kind, message


def place_asides(table: State, place: Callable[[Chunk], Chunk]) -> None:
    """Those in the upgraded state of a queue."""
    leased = [part for _, (_, aside, _, _) in table.get("leases", []) for part in aside]
    for part in (*table.get("returned", []), *leased):
        part[1] = place(Chunk.from_message(part[1])).to_message()


def _schema(encoded: bytes) -> bytes:
    """Format 1 does not say how fields are cut. It cut only those of uint8, by the rule that new schemas follow."""
    schema = Schema.parse(wire.unpack(encoded))
    return schema.uncut([name for name, field in schema.fields.items() if field.dtype != np.uint8]).encoded


def _chunk(packed: State) -> State:
    return {"schema": _schema(packed["schema"]), "rows": packed["rows"], "blocks": packed.get("sheets", [])}


def _identity(identity: State) -> State:
    settings, schema = identity["settings"], identity["schema"]
    if settings["roles"]:  # Under pydantic before 2.11.5, a role that was left out could be written as `next: []`.
        settings = settings | {"roles": {role: names for role, names in settings["roles"].items() if names != []}}
    made_by = RequestId.of_nonce(identity["nonce"], "create", identity["name"])
    return identity | {"settings": settings, "schema": schema and _schema(schema), "made_by": made_by}


def _tally(tally: State) -> State:
    counted = {name: count for name, count in tally["counters"].items() if name not in ("appended", "evicted")}
    # The first release charged every step to the ratio, and compared no observations.
    return tally | {"warm_up": 0, "chaining": (), "counted": counted, "notes": {}, "generator": None}


def _state(state: State, base: int) -> State:
    head, streams = state["head"], state["streams"]
    table = _tally(state) | {
        "streams": streams | {"names": streams["keys"], "table": streams["lanes"]},
        "cleared": head - state["counters"]["evicted"],
        "full_from": head - 1 if state["has_evicted"] else head,
    }
    if queue := state["queue"]:
        table |= {"cursor": head, "returned": [_aside(reply, base) for reply in queue["front"]], "leases": []}
        for learner, sequence, replies in queue["leases"]:
            aside = [_aside(reply, base) for reply in replies]
            table["leases"].append([learner, [sequence, aside, NO_NUMBERS, False]])
    receipts = state["receipts"].reshape(-1, 5)[:, :4]
    return {"generation": base, "receipts": receipts, "interrupted": NO_NUMBERS, "table": table}


def _aside(reply: State, base: int) -> list[Any]:
    """A queue's rows were kept as the reply that they had been sent in."""
    encoded, ids = _schema(reply["schema"]), reply["ids"]
    blocks = [_blocks(sheet) for sheet in reply.get("sheets", [])]
    rows: Rows = {"schema": encoded, "columns": reply["columns"], "blocks": blocks, "per_row": {"ids": ids}}
    return [ids - base, Packer(decode_schema(encoded)).pack_chunk(decode_rows(rows).values).to_message()]


def _blocks(sheet: State) -> Blocks:
    if "lz4" in sheet:
        return {"coding": "lz4", "data": sheet["lz4"], "index": sheet["keys"]}
    if "sizes" in sheet:
        return {"coding": "values", "data": sheet["raw"], "index": sheet["sizes"]}
    return {"coding": "raw", "data": sheet["raw"], "index": NO_NUMBERS}


def _take(request: State, table: Table | None) -> tuple[int, State]:
    """Format 1 logged the request, which has to be planned again."""
    if not isinstance(table, QueueTable):
        raise InvalidRequest("it belongs to another kind of buffer")
    taking = table.plan_take(request["count"], request["min_version"])
    kind = Kind.KEEP_ONLY if request["reader"] is None else Kind.TAKE
    return kind, {"taking": taking, "learner": request["reader"], "sequence": request["sequence"]}
