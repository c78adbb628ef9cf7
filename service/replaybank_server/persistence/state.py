"""Everything about a buffer but its rows, as plain messages. Each segment starts with it, so older ones can go."""

from typing import Any

from replaybank.protocol.schema.schema import Schema

from ..core.buffer import Buffer
from ..core.storage.breaks import Chaining
from .records import FORMAT

Message = dict[str, Any]

# The counters that no other record accounts for.
_TALLIED = ("sampled", "updated", "stale", "passed_over", "unused", "cuts")


def identity(buffer: Buffer, nonce: str | None, schema: Schema | None = None) -> Message:
    schema = schema or buffer.schema
    return {
        "format": FORMAT,
        "name": buffer.name,
        "base": buffer.base,
        "nonce": nonce,
        "settings": buffer.settings.describe(),
        "schema": schema.encoded if schema else None,
    }


def tally(buffer: Buffer) -> Message:
    """What sampling changes, and what replaying the appends does not work out again."""
    return {
        "counters": {name: buffer.counters[name] for name in _TALLIED},
        "sampled_steps": buffer.limiter.sampled,
        "warm_up": buffer.limiter.warm_up,
        "chaining": tuple(buffer.store.chaining) if buffer.store else (),
        "max_priority": buffer.store.max_priority if buffer.store else 1.0,
    }


def restore_tally(buffer: Buffer, message: Message) -> None:
    buffer.counters |= {name: int(count) for name, count in message["counters"].items() if name in buffer.counters}
    buffer.limiter.sampled = int(message["sampled_steps"])
    if (warm_up := message.get("warm_up", 0)) is not None:  # The first release charged every step.
        buffer.limiter.warm_up = int(warm_up)
    if buffer.store:
        buffer.store.chaining = Chaining(*map(int, message.get("chaining", ())))
        buffer.store.max_priority = max(buffer.store.max_priority, message["max_priority"])


def state(buffer: Buffer) -> Message | None:
    store = buffer.store
    if store is None or not buffer.settings.durable:
        return None
    return tally(buffer) | {
        "counters": buffer.counters,
        "appended_steps": buffer.limiter.appended,
        "head": store.head,
        "end": store.end,
        "has_evicted": store.has_evicted,
        "streams": store.streams.state(),
        "receipts": buffer.receipts.state(),
        "queue": buffer.queue.state() if buffer.queue else None,
    }


def restore_state(buffer: Buffer, message: Message) -> None:
    store = buffer.store
    assert store is not None
    store.evict_to(min(int(message["head"]), store.end))
    store.has_evicted = message["has_evicted"]
    store.streams.restore(message["streams"])
    buffer.receipts.restore(message["receipts"])
    buffer.limiter.appended = int(message["appended_steps"])
    restore_tally(buffer, message)
    if buffer.queue:
        buffer.queue.restore(message["queue"])
