"""The memory that the server may use, and each buffer's share of it."""

from replaybank.protocol.blocks.frames import stack_of
from replaybank.protocol.errors import InvalidRequest, OutOfSpace
from replaybank.protocol.limits import format_size
from replaybank.protocol.rows.chunk import Chunk
from replaybank.protocol.schema.schema import Schema

from .settings import Settings
from .storage.pool import BYTES_PER_BLOCK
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

    Blocks are in files. How many are distinct shows only as they come, so their index is counted append by append.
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

    def design(self, settings: Settings, schema: Schema, index_bytes: int = 0) -> Design:
        """Raises unless such a table fits, with an index of so many bytes."""
        design = design_table(settings, schema)
        try:
            self.budget.check(self.holder, design.memory_with(index_bytes))
        except OutOfSpace as error:
            raise OutOfSpace(
                f"{error}; {design.row_bytes:,} bytes are set aside for each of {design.slots:,} rows, "
                f"so lower its capacity{_hint_at_files(schema)}"
            ) from None
        return design

    def make_table(self, settings: Settings, schema: Schema, base: int) -> Table:
        # With room to spare, so that what was served comes back.
        return self.design(settings, schema).build(base, (self.budget.limit * 9 // 8 + 2**24) // BYTES_PER_BLOCK)

    def check_blocks(self, table: Table, chunk: Chunk) -> None:
        blocks = self.check_pools(table.store, chunk)
        try:
            self.budget.check(self.holder, table.memory_with(blocks * BYTES_PER_BLOCK))
        except OutOfSpace:
            raise self._too_many_blocks(blocks) from None
        if table.max_bytes is None:
            return
        if (largest := max(blocks.entries["size"].max(initial=0) for blocks in chunk.blocks)) > table.max_bytes:
            raise InvalidRequest(f"a value of {format_size(largest)} is over {self.holder}'s max_bytes")

    def check_pools(self, store: Store, chunk: Chunk) -> int:
        """The most blocks that the pools can hold after `chunk`."""
        blocks = store.blocks + sum(len(table.entries) for table in chunk.blocks)
        if blocks > store.room.most_blocks:
            raise self._too_many_blocks(blocks)
        return blocks

    def hold(self, size: int) -> None:
        """Keeps at least so much from others, until the next `settle`."""
        self.budget.assign(self.holder, max(size, self.budget.share_of(self.holder)))

    def settle(self, table: Table | None) -> None:
        """Call after a change. Without a table the share is given up."""
        self.budget.assign(self.holder, table.memory_with(table.store.index_bytes) + table.extra_bytes if table else 0)

    def _too_many_blocks(self, blocks: int) -> OutOfSpace:
        return OutOfSpace(
            f"{self.holder} has no room for the index of {blocks:,} frames and values of variable length: its "
            f"{format_size(blocks * BYTES_PER_BLOCK)}, the rows and the other buffers would pass the server's "
            f"--max-memory of {format_size(self.budget.limit)}. Raise that, or resume the buffer with a lower capacity"
        )


def _hint_at_files(schema: Schema) -> str:
    """For a buffer of the first release, which kept only uint8 as frames."""
    widest = max(schema.columns.values(), key=lambda column: column.size)
    if widest.pooled or not stack_of(widest.shape, widest.dtype.itemsize):
        return ""
    return f". Unless '{widest.name}' is a reward or a flag, exporting and importing the buffer moves it to files"
