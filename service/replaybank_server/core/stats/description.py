"""A buffer as `info` shows it."""

from ..buffer import Buffer
from ..readers.fields import Reply


def describe(buffer: Buffer) -> Reply:
    store, settings, limiter = buffer.store, buffer.settings, buffer.limiter
    return {
        "name": buffer.name,
        **settings.describe(),
        "slack": limiter.slack if limiter.ratio else None,
        "balance": limiter.balance if limiter.ratio else None,
        "schema": store.schema.describe() if store else None,
        "size": buffer.size,
        "drawable": buffer.size if buffer.queue or store is None else store.drawable,
        "unacknowledged": buffer.queue.leased_rows if buffer.queue else None,
        "first_id": buffer.base + buffer.head,
        "max_priority": (store.max_priority if store else 1.0) if settings.kind == "prioritized" else None,
        "bytes": {"stored": store.stored_bytes if store else 0, "raw": store.raw_bytes if store else 0},
        "blocks": sum(pool.blocks for pool in store.pools) if store else 0,
        "counters": dict(buffer.counters),
    }
