"""One buffer's share of the memory budget."""

from replaybank.protocol.errors import InvalidRequest, OutOfSpace
from replaybank.protocol.limits import format_size
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import Schema

from .blueprint import Blueprint
from .buffer import Buffer
from .storage.memory import Budget
from .storage.store import Store
from .storage.streams import Streams


class Quota:
    """A full ring's memory is taken up front, so that a lack of it shows at once and not in hours.

    How well frames compress shows only as they come. Without `max_bytes` their memory is taken append by append.
    """

    def __init__(self, budget: Budget, holder: str) -> None:
        self.holder = holder
        self._budget = budget

    def check_settings(self, buffer: Buffer) -> None:
        """What can be known before the schema is."""
        settings = buffer.settings
        least = settings.capacity * Streams.BYTES_PER_SLOT
        self._budget.check(self.holder, min(least, settings.max_bytes or least))

    def make_store(self, buffer: Buffer, schema: Schema) -> Store:
        blueprint = Blueprint(buffer.settings, schema)
        try:
            self._budget.check(self.holder, _fixed_bytes(blueprint))
        except OutOfSpace as error:
            if _evicting_max_bytes(blueprint):
                raise OutOfSpace(f"{error}; all of its max_bytes is set aside at once, so lower that") from None
            widest = max(schema.columns.values(), key=lambda column: column.size)
            hint = ", and if it holds images, uint8 would be stored once and compressed" * (len(widest.shape) > 1)
            raise OutOfSpace(f"{error}; its largest field is '{widest.name}', {widest.field}{hint}") from None
        # With room to spare: recovery may code the same frames against other keys, and must still fit them.
        return Store(blueprint, buffer.base, self._budget.limit * 9 // 8 + 2**24)

    def install(self, buffer: Buffer, store: Store | None) -> None:
        buffer.store = store
        self.settle(buffer)

    def check_blocks(self, store: Store, chunk: Chunk) -> None:
        if not chunk.blocks:
            return
        blocks, max_bytes = self.check_pools(store, chunk), _evicting_max_bytes(store.blueprint)
        if max_bytes is None:
            try:
                self._budget.check(self.holder, _fixed_bytes(store.blueprint) + blocks)
            except OutOfSpace:
                raise self._too_many_blocks(store, blocks) from None
        elif (largest := max(table.entries["size"].max(initial=0) for table in chunk.blocks)) > max_bytes:
            raise InvalidRequest(f"a value of {format_size(largest)} is over {self.holder}'s max_bytes")

    def check_pools(self, store: Store, chunk: Chunk) -> int:
        """The most that the pools can hold after `chunk`."""
        tables = chunk.blocks_by_kind
        blocks = sum(pool.used_bytes + pool.most_bytes_for(tables.get(pool.group.frame_bytes)) for pool in store.pools)
        if blocks > store.pool_limit:
            raise self._too_many_blocks(store, blocks)
        return blocks

    def check_new_reader(self) -> None:
        if self._budget.used > self._budget.limit:
            raise OutOfSpace(f"unacknowledged batches fill the server's --max-memory: close readers of {self.holder}")

    def settle(self, buffer: Buffer) -> None:
        """Call after a change."""
        store, size = buffer.store, buffer.queue.nbytes if buffer.queue else 0
        if store:
            size += _fixed_bytes(store.blueprint)
            if _evicting_max_bytes(store.blueprint) is None:
                size += sum(pool.resident_bytes for pool in store.pools)
        self._budget.assign(self.holder, size)

    def release(self) -> None:
        self._budget.assign(self.holder, 0)

    def _too_many_blocks(self, store: Store, size: int) -> OutOfSpace:
        effect = "makes writers wait" if store.settings.kind == "queue" else "evicts the oldest rows"
        return OutOfSpace(
            f"{self.holder} has no room for more frames and values of variable length: they would take "
            f"{format_size(size)}, and with its rows and the other buffers pass the server's --max-memory of "
            f"{format_size(self._budget.limit)}. Raise that, or create the buffer with a max_bytes that fits, which "
            f"{effect} instead"
        )


def _evicting_max_bytes(blueprint: Blueprint) -> int | None:
    return blueprint.settings.max_bytes if blueprint.settings.kind != "queue" and blueprint.schema.groups else None


def _fixed_bytes(blueprint: Blueprint) -> int:
    return _evicting_max_bytes(blueprint) or blueprint.slots * blueprint.row_bytes
