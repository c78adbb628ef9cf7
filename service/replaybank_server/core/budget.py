"""The memory that the server may use, and each buffer's share of it."""

from replaybank.protocol.errors import InvalidRequest, OutOfSpace
from replaybank.protocol.limits import format_size
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import Schema

from .settings import Settings
from .storage.store import Store
from .storage.streams import Streams
from .tables.kinds import Design, design_table
from .tables.table import Table


class Budget:
    """The memory that all holders together may use."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._shares: dict[str, int] = {}

    def share_of(self, holder: str) -> int:
        return self._shares.get(holder, 0)

    def check(self, holder: str, size: int) -> None:
        """Raises unless `holder`'s share may become `size` bytes."""
        share = self.share_of(holder)
        if size > share and self.used - share + size > self.limit:
            others = self.used - share
            raise OutOfSpace(
                f"{holder} needs {format_size(size)}, but the server's --max-memory is {format_size(self.limit)} "
                f"and others hold {format_size(others)}, so {format_size(others + size - self.limit)} are lacking"
            )

    def assign(self, holder: str, size: int) -> None:
        self.used += size - self._shares.pop(holder, 0)
        if size:
            self._shares[holder] = size


class Quota:
    """A full ring's memory is taken up front, so that a lack of it shows at once and not in hours.

    How well frames compress shows only as they come. Without `max_bytes` their memory is taken append by append.
    """

    def __init__(self, budget: Budget, name: str) -> None:
        self.holder = f"buffer '{name}'"
        self.budget = budget

    def check_new(self, settings: Settings, schema: Schema | None) -> None:
        """For a table that is yet to be made. Something is known even before the schema is."""
        least = settings.capacity * Streams.BYTES_PER_SLOT
        self.budget.check(self.holder, min(least, settings.max_bytes or least))
        if schema:
            self.design(settings, schema)

    def design(self, settings: Settings, schema: Schema, block_bytes: int = 0) -> Design:
        """Raises unless such a table fits, with so many bytes of blocks."""
        design = design_table(settings, schema)
        try:
            self.budget.check(self.holder, design.bytes_with(block_bytes))
        except OutOfSpace as error:
            if design.is_bounded:
                raise OutOfSpace(f"{error}; all of its max_bytes is set aside at once, so lower that") from None
            widest = max(schema.columns.values(), key=lambda column: column.size)
            hint = ", and if it holds images, uint8 would be stored once and compressed" * (len(widest.shape) > 1)
            raise OutOfSpace(f"{error}; its largest field is '{widest.name}', {widest.field}{hint}") from None
        return design

    def make_table(self, settings: Settings, schema: Schema, base: int) -> Table:
        # With room to spare: recovery may code the same frames against other keys, and must still fit them.
        return self.design(settings, schema).build(base, self.budget.limit * 9 // 8 + 2**24)

    def check_blocks(self, table: Table, chunk: Chunk) -> None:
        store, size = table.store, self.check_pools(table.store, chunk)
        if table.max_bytes is None:
            try:
                self.budget.check(self.holder, store.slots * store.room.row_bytes + size)
            except OutOfSpace:
                raise self._too_many_blocks(size) from None
        elif (largest := max(blocks.entries["size"].max(initial=0) for blocks in chunk.blocks)) > table.max_bytes:
            raise InvalidRequest(f"a value of {format_size(largest)} is over {self.holder}'s max_bytes")

    def check_pools(self, store: Store, chunk: Chunk) -> int:
        """The most that the pools can hold after `chunk`."""
        tables = chunk.blocks_by_kind
        size = sum(pool.used_bytes + pool.most_bytes_for(tables.get(pool.group.frame_bytes)) for pool in store.pools)
        if size > store.room.pool_limit:
            raise self._too_many_blocks(size)
        return size

    def hold(self, size: int) -> None:
        """Keeps at least so much from others, until the next `settle`."""
        self.budget.assign(self.holder, max(size, self.budget.share_of(self.holder)))

    def settle(self, table: Table | None) -> None:
        """Call after a change. Without a table the share is given up."""
        size = 0
        if table:
            store = table.store
            blocks = sum(pool.resident_bytes for pool in store.pools)
            size = (table.max_bytes or store.slots * store.room.row_bytes + blocks) + table.extra_bytes
        self.budget.assign(self.holder, size)

    def _too_many_blocks(self, size: int) -> OutOfSpace:
        return OutOfSpace(
            f"{self.holder} has no room for more frames and values of variable length: they would take "
            f"{format_size(size)}, and with its rows and the other buffers pass the server's --max-memory of "
            f"{format_size(self.budget.limit)}. Raise that, or resume the buffer with a max_bytes that fits: then "
            "the oldest rows are evicted, or a queue's writers wait"
        )
