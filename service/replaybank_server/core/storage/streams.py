"""Which row follows which. Each row links to its neighbours in its stream, so interleaved actors never mix."""

from typing import Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import NO_NUMBERS, Array
from replaybank.protocol.limits import MAX_STREAMS

from ..settings import Sequences
from . import links
from .grouping import Grouping
from .links import APPEND, EPISODE, LINK, MODES, STREAM
from .memory import reserve

RECENT_EPISODES = 100


class Windows(NamedTuple):
    """The slots whose windows an append completed, and for each the appended row that did it, or for a cut NO_ROW."""

    slots: Array
    completed_by: Array


NO_WINDOWS = Windows(NO_NUMBERS, NO_NUMBERS)


class Streams:
    """Streams go by their names, which are their keys without the flags. Each is known until it is released."""

    BYTES_PER_SLOT = LINK.itemsize

    def __init__(self, slots: int, sequences: Sequences | None) -> None:
        self._rule = (sequences.length, sequences.stride, MODES.index(sequences.episodes)) if sequences else (0, 1, 0)
        self._index_of: dict[int, int] = {}
        self._table = np.zeros(16, STREAM)
        self._slots = slots
        self.unlinked_end = 0  # One past the newest row that has no stream.
        self.clear()

    def __len__(self) -> int:
        return len(self._index_of)

    def clear(self) -> None:
        self.links, self.has_links = reserve(self._slots, LINK), False
        self._episodes = np.zeros(RECENT_EPISODES, EPISODE)
        self.episode_count = 0

    @property
    def names(self) -> Array:
        return np.fromiter(self._index_of, np.int64, len(self))

    @property
    def known(self) -> Array:
        """A STREAM for each of `names`."""
        return self._table[: len(self)]

    @property
    def recent_episodes(self) -> Array:
        """Newest first."""
        return np.roll(self._episodes, -self.episode_count)[::-1][: self.episode_count]

    def link(self, grouping: Grouping, keys: Array, ends: Array, rewards: Array, first: int, head: int) -> Windows:
        """Adds the rows numbered from `first`."""
        if 0 in grouping.names:  # Recovery joins appends with and without a stream.
            unlinked = np.flatnonzero(grouping.stream_of == grouping.names.index(0))
            self.unlinked_end = first + int(unlinked[-1]) + 1
        indices, length = self._admit(grouping.names), self._rule[0]
        stream_of, self.has_links = indices[grouping.stream_of], True
        append = np.array([(first, head, self.episode_count, *self._rule)], APPEND)
        if length:
            links.forget_evicted_waiting(self.links, self._table, indices, head)
        links.link_rows(self.links, self._table, self._episodes, append, stream_of, keys, ends, rewards)
        self.episode_count = append["episodes"].item()
        if not length:
            return NO_WINDOWS
        windows = np.empty((2, min(len(keys) + len(indices) * length, self._slots)), np.int64)
        completed = links.complete_windows(self.links, self._table, append, stream_of, windows)
        return Windows(windows[0, :completed], windows[1, :completed])

    def interrupt(self, names: Array) -> None:
        """Steps of these streams' episodes are missing, so those are not counted and later rows do not link back."""
        indices = self._admit(names.tolist())
        self._table[indices] = np.array((-1, 0, 0.0, 0, 0, True), STREAM)

    def in_episodes(self) -> Array:
        """The names of the streams whose next row goes on with an episode."""
        return self.names[(self.known["position"] > 0) | self.known["partial"]]

    def least_needed(self, arriving: list[int]) -> Array:
        """The names to release so that the streams `arriving` fit: those between episodes first, and old before new."""
        lacking = len(self) + sum(name not in self._index_of for name in arriving) - MAX_STREAMS
        if lacking <= 0:
            return NO_NUMBERS
        others = ~np.isin(self.names, arriving)
        names, streams = self.names[others], self.known[others]
        is_busy = (streams["position"] > 0) | (streams["waiting"] > 0)
        # Many at once, because each release costs as much as the table is long.
        count = max(lacking, MAX_STREAMS // 16, np.count_nonzero(~is_busy) // 2)
        return names[np.lexsort((streams["last"], is_busy))[:count]]

    def release(self, names: Array) -> None:
        """Their rows stay linked. A row that comes later under one of the names starts a new stream."""
        kept = ~np.isin(self.names, names)
        self._adopt(self.names[kept], self.known[kept])

    def rename_all(self, mask: int) -> None:
        """Their rows and windows stay as they are, but no later row continues them."""
        names = self.names
        self._adopt(np.where(names, names ^ mask, 0), self.known)

    def newest_slots(self, names: list[int], head: int) -> Array:
        """Of the streams with these names, and -1 for one that has no row."""
        indices = np.array([self._index_of.get(name, -1) for name in names])
        lasts = np.where(indices >= 0, self._table["last"][indices], -1)
        return np.where(lasts >= head, lasts % self._slots, -1)

    def last_seen(self, start: int, stop: int) -> Array:
        """The names of the streams whose newest row has a number in this range."""
        is_in_range = (self.known["last"] >= start) & (self.known["last"] < stop)
        return self.names[is_in_range] if is_in_range.any() else NO_NUMBERS  # Listing the names is the dear part.

    def waiting_windows(self, names: Array, head: int) -> Array:
        """The slots that start a window which lacks steps, in these streams."""
        streams = self._table[[self._index_of[name] for name in names.tolist() if name in self._index_of]]
        tails = np.zeros(len(streams), EPISODE)
        tails["last"], tails["length"] = streams["last"], streams["waiting"]
        slots = self.trace_back(tails, head, min(int(tails["length"].sum()), self._slots))
        return np.unique(slots[self.links["starts_window"][slots]])

    def episodes_through(self, numbers: Array) -> tuple[Array, Array]:
        """The recent and the running episodes that hold any of these sorted rows, and for each row which, or -1."""
        lasts = np.empty_like(numbers)
        links.find_last_rows(self.links, numbers, lasts)
        streams, ended = self.known, self.recent_episodes
        streams = streams[np.isin(streams["last"], lasts) & (streams["position"] > 0)]
        running = np.zeros(len(streams), EPISODE)
        running["last"], running["length"], running["reward"] = streams["last"], streams["position"], streams["reward"]
        episodes = np.sort(np.concatenate([ended[np.isin(ended["last"], lasts)], running]), order="last")
        return episodes, np.where(np.isin(lasts, episodes["last"]), np.searchsorted(episodes["last"], lasts), -1)

    def set_returns(self, lasts: Array, returns: Array) -> None:
        """Of the recent or running episodes whose newest rows have these sorted numbers."""
        streams, ended = self.known, self._episodes
        for episodes, has_steps in ((streams, streams["position"] > 0), (ended, ended["length"] > 0)):
            chosen = np.flatnonzero(np.isin(episodes["last"], lasts) & has_steps)
            episodes["reward"][chosen] = returns[np.searchsorted(lasts, episodes["last"][chosen])]

    def follow(self, slots: Array, steps: int, stops: int) -> Array:
        """From each slot the path of up to `steps` slots, padded with -1. It ends at a row with a bit of `stops`."""
        paths = np.empty((len(slots), steps), np.int64)
        links.follow(self.links, slots, stops, paths)
        return paths

    def trace_back(self, episodes: Array, head: int, most: int) -> Array:
        """Up to `most` slots that hold these episodes' steps, each episode's newest first."""
        slots = np.empty(most, np.int64)
        return slots[: links.trace_back(self.links, episodes.copy(), head, slots)]

    def chains_of(self, slots: Array) -> Array:
        return self.links["chain"][slots].astype(np.int64)

    def restore_links(self, slots: Array, saved: Array, ends: Array) -> None:
        """The `ends` are read from the rows again, because the release that saved them may have known fewer flags."""
        self.links[slots], self.has_links = saved, True
        self.links["ends_episode"][slots] = ends & links.ENDS_EPISODE
        self.links["stops_return"][slots] = ends & links.STOPS_RETURN

    def state(self) -> dict[str, Any]:
        return {
            "names": self.names,
            "table": self.known.view(np.uint8),
            "episodes": self._episodes.view(np.uint8),
            "episode_count": self.episode_count,
            "unlinked_end": self.unlinked_end,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._adopt(state["names"], state["table"].view(STREAM))
        self._episodes = state["episodes"].copy().view(EPISODE)
        self.episode_count, self.unlinked_end = state["episode_count"], state["unlinked_end"]

    def _adopt(self, names: Array, streams: Array) -> None:
        self._index_of = dict(zip(names.tolist(), range(len(streams)), strict=True))
        self._table = np.concatenate([streams, np.zeros(16, STREAM)], dtype=STREAM)

    def _admit(self, names: list[int]) -> Array:
        """The indices of these distinct streams, of which any may be new."""
        index_of = self._index_of
        if new := [name for name in names if name not in index_of]:
            start, stop = len(index_of), len(index_of) + len(new)
            if stop > len(self._table):
                self._table = np.concatenate([self._table, np.zeros(stop, STREAM)], dtype=STREAM)
            self._table["last"][start:stop] = -1
            index_of.update(zip(new, range(start, stop), strict=True))
        return np.fromiter(map(index_of.__getitem__, names), np.int64, len(names))
