"""Building the table that a buffer's settings ask for."""

from typing import NamedTuple

from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.schema.schema import Schema

from ..blueprint import Blueprint
from ..selectors.prioritized import Prioritized, PrioritizedWindows
from ..selectors.selector import Weights
from ..selectors.uniform import Uniform
from ..settings import Settings
from ..storage.store import Room, Store
from ..storage.streams import Streams
from .queue import QueueTable
from .ring import RingTable
from .table import Table


class Design(NamedTuple):
    """A table before any memory is taken."""

    settings: Settings
    blueprint: Blueprint
    slots: int
    row_bytes: int

    def memory_with(self, index_bytes: int) -> int:
        return table_type(self.settings).memory_for(self.settings, self.slots * self.row_bytes, index_bytes)

    def fits(self, table: Table) -> bool:
        """Whether that table can take these settings as it is."""
        old, new = table.settings, self.settings
        return (old.capacity, table.store.slots, old.roles or None) == (new.capacity, self.slots, new.roles or None)

    def build(self, base: int, most_blocks: int) -> Table:
        store = Store(self.blueprint, Room(self.slots, self.row_bytes, most_blocks), base)
        if table_type(self.settings) is QueueTable:
            return QueueTable(self.settings, store)
        return RingTable(self.settings, store, _weights_type(self.settings))


def table_type(settings: Settings) -> type[Table]:
    return QueueTable if settings.kind == "queue" else RingTable


def design_table(settings: Settings, schema: Schema) -> Design:
    """Refuses settings that the schema cannot serve."""
    blueprint, max_bytes = Blueprint(settings, schema), settings.max_bytes
    row_bytes = schema.width + Streams.BYTES_PER_SLOT + _weights_type(settings).BYTES_PER_SLOT
    if table_type(settings) is QueueTable:
        slots = settings.capacity * 2 - 1  # A queue that is one row short of its capacity takes a whole append.
        return Design(settings, blueprint, slots, row_bytes)
    slots = min(settings.capacity, max_bytes // row_bytes) if max_bytes else settings.capacity
    if slots < settings.window_length:
        raise InvalidRequest(f"max_bytes={max_bytes} cannot hold {settings.window_length} rows of {row_bytes} bytes")
    return Design(settings, blueprint, slots, row_bytes)


def _weights_type(settings: Settings) -> type[Weights]:
    if settings.sequences:  # Not every row starts a window, so even a circular buffer's need a sum tree.
        return PrioritizedWindows
    return Prioritized if settings.has_priorities else Uniform
