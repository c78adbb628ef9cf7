"""Which row follows which. Each row links to its neighbours in its stream, so interleaved actors never mix."""

from typing import Any, NamedTuple

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.errors import OutOfSpace
from replaybank.protocol.limits import MAX_STREAMS
from replaybank.protocol.rows.stream_keys import CUT, FLAG_BITS, RESET

from ..kernels import flag, helper, i8, kernel, prefetch, reads, writes
from ..settings import Sequences
from .grouping import Grouping, group_by_stream
from .memory import reserve

RECENT_EPISODES = 100

# Links are distances in rows, and 0 for none. Rows that are linked share a `run`, which is 0 without a stream.
_LINK_FLAGS = [("ends_episode", "?"), ("starts_window", "?"), ("stops_return", "?")]
LINK = np.dtype([("next", "i4"), ("previous", "i4"), ("run", "i4"), *_LINK_FLAGS], align=True)
# `position` counts the episode's steps so far. The `waiting` rows from `oldest` to `last` still lack a whole window.
LANE = np.dtype(
    [("last", "i8"), ("position", "i8"), ("reward", "f8"), ("oldest", "i8"), ("waiting", "i4"), ("partial", "?")],
    align=True,
)
EPISODE = np.dtype([("last", "i8"), ("length", "i8"), ("reward", "f8")])

# What a row's flags say: the episode is over for every agent, or at least for one.
ENDS_EPISODE, STOPS_RETURN = 1, 2
NO_ROW = -1

_PAD, _WITHIN, _ACROSS = range(3)
_MODES = {"pad": _PAD, "within": _WITHIN, "across": _ACROSS}


class Windows(NamedTuple):
    """The slots whose windows an append completed, and for each the appended row that did it, or for a cut NO_ROW."""

    slots: Array
    completed_by: Array


class Streams:
    """A lane holds what is known of one stream. It outlives the stream's rows until its place is needed."""

    BYTES_PER_SLOT = LINK.itemsize

    def __init__(self, slots: int, sequences: Sequences | None) -> None:
        self._rule = (sequences.length, sequences.stride, _MODES[sequences.episodes]) if sequences else (0, 1, _PAD)
        self._lane_of: dict[int, int] = {}
        self._lanes = np.zeros(16, LANE)
        self._slots = slots
        self.unlinked_end = 0  # One past the newest row that has no stream.
        self.clear()

    def clear(self) -> None:
        self.links = reserve(self._slots, LINK)
        self._episodes = np.zeros(RECENT_EPISODES, EPISODE)
        self.episode_count = 0

    @property
    def recent_episodes(self) -> Array:
        """Newest first."""
        return np.roll(self._episodes, -self.episode_count)[::-1][: self.episode_count]

    @property
    def has_streams(self) -> bool:
        return bool(self._lane_of)

    def check_room(self, keys: Array, head: int) -> None:
        if len(self._lane_of) + len(keys) <= MAX_STREAMS:
            return
        new = sum(key not in self._lane_of for key in np.unique(keys >> FLAG_BITS).tolist())
        live = np.count_nonzero(self._lanes["last"][: len(self._lane_of)] >= head) if new else 0
        if live + new > MAX_STREAMS:
            raise OutOfSpace(f"over the limit of {MAX_STREAMS:,} streams with rows in one buffer: reuse stream names")

    def pass_over(self, first: int, end: int) -> None:
        """Notes rows that have no stream."""
        self.unlinked_end = end
        if self._lane_of:
            self.links[np.arange(max(first, end - self._slots), end) % self._slots] = 0

    def link(self, keys: Array, ends: Array, rewards: Array, first: int, head: int) -> Windows:
        """Adds the rows numbered from `first`. Those below `head` were evicted on arrival and only count."""
        if np.count_nonzero(keys) < len(keys):
            self.unlinked_end = first + int(np.flatnonzero(keys == 0)[-1]) + 1
        lanes, streams = self._lanes_for(group_by_stream(keys), head)
        most = min(len(keys) + streams * self._rule[0], self._slots) if self._rule[0] else 0
        windows = np.empty((2, most), np.int64)
        completed, self.episode_count = _link(
            self.links, self._lanes, lanes, keys, ends, rewards, first, head, *self._rule, windows,
            self._episodes, self.episode_count,
        )  # fmt: skip
        return Windows(windows[0, :completed], windows[1, :completed])

    def newest_slots(self, names: list[int], head: int) -> Array:
        """Of the streams with these names, and -1 for one that has no row."""
        lanes = np.array([self._lane_of.get(name, -1) for name in names])
        lasts = np.where(lanes >= 0, self._lanes["last"][lanes], -1) if self._lane_of else lanes
        return np.where(lasts >= head, lasts % self._slots, -1)

    def lanes_of(self, keys: Array) -> Array:
        known = [self._lane_of.get(name) for name in (keys >> FLAG_BITS).tolist()]
        return np.array([lane for lane in known if lane is not None], np.int64)

    def lanes_last_seen(self, start: int, stop: int) -> Array:
        """Those whose newest row has a number in this range."""
        lasts = self._lanes["last"][: len(self._lane_of)]
        return np.flatnonzero((lasts >= start) & (lasts < stop))

    def waiting_windows(self, lanes: Array, head: int) -> Array:
        """The slots that start a window which lacks steps, in these lanes."""
        tails = np.zeros(len(lanes), EPISODE)
        tails["last"], tails["length"] = self._lanes["last"][lanes], self._lanes["waiting"][lanes]
        slots = self.trace_back(tails, head, min(int(tails["length"].sum()), self._slots))
        return np.unique(slots[self.links["starts_window"][slots]])

    def episodes_through(self, numbers: Array) -> tuple[Array, Array]:
        """The recent and the running episodes that hold any of these sorted rows, and for each row which, or -1."""
        lasts = np.empty_like(numbers)
        _find_last_rows(self.links, numbers, lasts)
        lanes, ended = self._lanes[: len(self._lane_of)], self.recent_episodes
        lanes = lanes[np.isin(lanes["last"], lasts) & (lanes["position"] > 0)]
        running = np.zeros(len(lanes), EPISODE)
        running["last"], running["length"], running["reward"] = lanes["last"], lanes["position"], lanes["reward"]
        episodes = np.sort(np.concatenate([ended[np.isin(ended["last"], lasts)], running]), order="last")
        return episodes, np.where(np.isin(lasts, episodes["last"]), np.searchsorted(episodes["last"], lasts), -1)

    def set_returns(self, lasts: Array, returns: Array) -> None:
        """Of the recent or running episodes whose newest rows have these sorted numbers."""
        lanes, ended = self._lanes[: len(self._lane_of)], self._episodes
        for episodes, has_steps in ((lanes, lanes["position"] > 0), (ended, ended["length"] > 0)):
            chosen = np.flatnonzero(np.isin(episodes["last"], lasts) & has_steps)
            episodes["reward"][chosen] = returns[np.searchsorted(lasts, episodes["last"][chosen])]

    def follow(self, slots: Array, steps: int, *, across: bool) -> Array:
        """From each slot the path of up to `steps` slots, padded with -1."""
        paths = np.empty((len(slots), steps), np.int64)
        _follow(self.links, slots, across, paths)
        return paths

    def trace_back(self, episodes: Array, head: int, most: int) -> Array:
        """Up to `most` slots that hold these episodes' steps, each episode's newest first."""
        slots = np.empty(most, np.int64)
        return slots[: _trace_back(self.links, episodes.copy(), head, slots)]

    def runs_of(self, slots: Array) -> Array:
        return self.links["run"][slots].astype(np.int64)

    def keys_of(self, slots: Array) -> Array:
        return self.runs_of(slots) << FLAG_BITS

    def cut_all(self) -> None:
        lanes = self._lanes
        lanes["last"], lanes["waiting"], lanes["position"], lanes["partial"] = -1, 0, 0, True

    def state(self) -> dict[str, Any]:
        return {
            "keys": np.fromiter(self._lane_of, np.int64),
            "lanes": self._lanes[: len(self._lane_of)].view(np.uint8),
            "episodes": self._episodes.view(np.uint8),
            "episode_count": self.episode_count,
            "unlinked_end": self.unlinked_end,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._lanes, self._episodes = state["lanes"].copy().view(LANE), state["episodes"].copy().view(EPISODE)
        self._lane_of = dict(zip(state["keys"].tolist(), range(len(self._lanes)), strict=True))
        self.episode_count, self.unlinked_end = state["episode_count"], state["unlinked_end"]

    def _lanes_for(self, grouping: Grouping, head: int) -> tuple[Array, int]:
        keys = grouping.names
        if new := [key for key in keys if key not in self._lane_of]:
            if len(self._lane_of) + len(new) > len(self._lanes):
                self._make_room(len(new), set(keys), head)
            first = len(self._lane_of)
            self._lanes["last"][first : first + len(new)] = -1
            self._lane_of.update(zip(new, range(first, first + len(new)), strict=True))
        return np.array([self._lane_of[key] for key in keys])[grouping.stream_of], len(keys)

    def _make_room(self, count: int, needed: set[int], head: int) -> None:
        """Grows the table. Once it is large, streams without rows are forgotten first."""
        keys, lanes = list(self._lane_of), self._lanes[: len(self._lane_of)]
        if len(keys) + count > MAX_STREAMS // 4:
            kept = (lanes["last"] >= head) | np.array([key in needed for key in keys], bool)
            keys, lanes = np.array(keys, np.int64)[kept].tolist(), lanes[kept]
        self._lane_of = dict(zip(keys, range(len(keys)), strict=True))
        self._lanes = np.zeros(2 * (len(keys) + count), LANE)
        self._lanes[: len(keys)] = lanes


@helper
def _find_waiting(links: Array, lane: np.void, head: int) -> None:
    """Recounts the lane's waiting rows after the oldest of them were evicted."""
    oldest, waiting = lane["last"], 0
    while oldest >= head:
        lane["oldest"] = oldest
        waiting += 1
        back = links[oldest % len(links)]["previous"]
        oldest = oldest - back if back else -1
    lane["waiting"] = waiting


@helper
def _complete_oldest(links: Array, lane: np.void, row: int, windows: Array, completed: int) -> int:
    """The lane's oldest waiting row waits no more. Returns the new count of `windows`."""
    slot = lane["oldest"] % len(links)
    if links[slot]["starts_window"]:
        windows[0, completed], windows[1, completed] = slot, row
        completed += 1
    lane["oldest"] += links[slot]["next"]
    lane["waiting"] -= 1
    return completed


@kernel(
    writes(LINK), writes(LANE), reads("i8"), reads("i8"), reads("u1"), reads("f8"), i8, i8, i8, i8, i8, writes("i8", 2),
    writes(EPISODE), i8,
)  # fmt: skip
def _link(
    links: Array, lanes: Array, lane_of: Array, keys: Array, ends: Array, rewards: Array, first: int, head: int,
    length: int, stride: int, mode: int, windows: Array, episodes: Array, episode_count: int,
) -> tuple[int, int]:  # fmt: skip
    slots, completed = len(links), 0
    for i in range(len(keys)):
        lane, number = lanes[lane_of[i]], first + i
        if keys[i] == 0:  # Recovery joins appends with and without a stream.
            if number >= head:
                link = links[number % slots]
                link["next"], link["previous"], link["run"] = 0, 0, 0
            continue
        ends_episode = ends[i] & ENDS_EPISODE != 0
        if lane["waiting"] and lane["oldest"] < head:
            _find_waiting(links, lane, head)
        if keys[i] & CUT or (keys[i] & RESET and lane["position"] > 0):
            while lane["waiting"] and mode == _PAD:
                completed = _complete_oldest(links, lane, NO_ROW, windows, completed)
            lane["partial"] = (lane["partial"] or lane["position"] > 0) and not keys[i] & RESET
            lane["last"], lane["position"], lane["reward"], lane["waiting"] = -1, 0, 0.0, 0

        if number >= head:
            distance = number - lane["last"] if lane["last"] >= head else 0
            link = links[number % slots]
            link["next"], link["previous"] = 0, distance
            link["ends_episode"], link["stops_return"] = ends_episode, ends[i] & STOPS_RETURN != 0
            link["starts_window"] = lane["position"] % stride == 0
            link["run"] = links[lane["last"] % slots]["run"] if distance else number % (2**31 - 1) + 1
            if distance:
                links[lane["last"] % slots]["next"] = distance
            if length:
                if lane["waiting"] == 0:
                    lane["oldest"] = number
                lane["waiting"] += 1
                while lane["waiting"] == length or (lane["waiting"] and ends_episode and mode == _PAD):
                    completed = _complete_oldest(links, lane, i, windows, completed)

        lane["last"] = number
        lane["position"] += 1
        lane["reward"] += rewards[i]
        if ends_episode:
            if not lane["partial"]:
                episode = episodes[episode_count % len(episodes)]
                episode["last"], episode["length"], episode["reward"] = number, lane["position"], lane["reward"]
                episode_count += 1
            lane["position"], lane["reward"], lane["partial"] = 0, 0.0, False
            if mode == _WITHIN:
                lane["waiting"] = 0
    return completed, episode_count


@kernel(reads(LINK), reads("i8"), flag, writes("i8", 2))
def _follow(links: Array, slots: Array, across: bool, paths: Array) -> None:
    for i in range(len(slots)):
        paths[i, 0] = slots[i]
        prefetch(links, slots[i] * links.itemsize)
    # Step by step over the whole batch, so that the cache misses of different paths overlap.
    for step in range(1, paths.shape[1]):
        for i in range(len(slots)):
            slot, paths[i, step] = paths[i, step - 1], -1
            if slot >= 0 and links[slot]["next"] and (across or not links[slot]["ends_episode"]):
                slot += links[slot]["next"]
                paths[i, step] = slot = slot - len(links) if slot >= len(links) else slot
                prefetch(links, slot * links.itemsize)


@kernel(reads(LINK), reads("i8"), writes("i8"))
def _find_last_rows(links: Array, numbers: Array, lasts: Array) -> None:
    """Newest first, so that a walk can stop at the next of the sorted `numbers` that it meets."""
    for i in range(len(numbers) - 1, -1, -1):
        number, later = numbers[i], i
        while links[number % len(links)]["next"] and not links[number % len(links)]["ends_episode"]:
            number += links[number % len(links)]["next"]
            while later < len(numbers) - 1 and numbers[later] < number:
                later += 1
            if numbers[later] == number:
                number = lasts[later]
                break
        lasts[i] = number


@kernel(reads(LINK), reads(EPISODE), i8, writes("i8"))
def _trace_back(links: Array, episodes: Array, head: int, slots: Array) -> int:
    count = 0
    for i in range(len(episodes)):
        number = episodes[i]["last"]
        for _ in range(episodes[i]["length"]):
            if number < head or count == len(slots):
                break
            slots[count] = number % len(links)
            back = links[slots[count]]["previous"]
            number = number - back if back else -1
            count += 1
    return count
