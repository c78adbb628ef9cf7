"""Each row's own fields."""

from replaybank.protocol.arrays import Array
from replaybank.protocol.messages import Rows
from replaybank.protocol.rows.columns import Layout

from .reader import Reader


class Fields(Reader):
    def read(self, slots: Array) -> Rows:
        return self.gather(Layout(self.store.schema, len(slots)), slots)
