"""Linking stored rows again, after a change of roles has changed where their episodes end."""

from collections.abc import Iterator

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.rows.stream_keys import FLAG_BITS, random_key

from .breaks import mark_breaks
from .grouping import group_by_stream
from .store import Chaining, Store
from .streams import Streams, Windows

_SLICE_BYTES = 2**22


class Relinking:
    """Gives `new`, which shares the rows of `old`, links of its own. Cuts that were made stay.

    A chain that its stream may still continue keeps that stream's name. The others are `closed`: they get names of
    their own, to be released afterwards. Where a chain's first episode began is unknown, so that one is not counted.
    """

    def __init__(self, old: Store, new: Store) -> None:
        self._old, self._new = old, new
        new.streams, new.chaining = Streams(new.slots, new.blueprint.sequences), Chaining()
        names, lasts = old.streams.names, old.streams.known["last"]
        live = lasts >= old.head
        self._chains = np.unique(old.streams.chains_of(old.slots_of(old.head, old.end)))
        self._names = np.where(self._chains, self._chains ^ (random_key() >> FLAG_BITS), 0)
        self._names[np.searchsorted(self._chains, old.streams.chains_of(lasts[live] % old.slots))] = names[live]
        self.closed = np.setdiff1d(self._names, names)
        new.streams.interrupt(np.union1d(self._names, old.streams.in_episodes()))

    def run(self) -> Iterator[tuple[Array, Windows]]:
        """Yields each slice's slots, and the windows that it completed."""
        old, new, step = self._old, self._new, self._old.rows_in(_SLICE_BYTES)
        for first in range(old.head, old.end, step):
            slots = old.slots_of(first, min(first + step, old.end))
            chunk = old.export(slots)
            chunk.streams[:] = self._names[np.searchsorted(self._chains, chunk.streams >> FLAG_BITS)] << FLAG_BITS
            grouping = group_by_stream(chunk.streams)
            if grouping:
                chunk, _, new.chaining = mark_breaks(new, chunk, grouping)
            yield slots, new.link(chunk, first, grouping)
