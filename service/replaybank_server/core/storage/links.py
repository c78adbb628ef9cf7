"""The kernels that link rows into streams, and that walk along the links."""

from typing import Annotated

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.rows.stream_keys import CUT, RESET

from ..kernels import Bytes, Floats, Ints, IntsOut, helper, kernel, prefetch, reads, writes

# Links are distances in rows, and 0 for none. Rows that are linked share a `chain` number, which is 0 without a stream.
_LINK_FLAGS = [("ends_episode", "?"), ("starts_window", "?"), ("stops_return", "?")]
LINK = np.dtype([("next", "i4"), ("previous", "i4"), ("chain", "i4"), *_LINK_FLAGS], align=True)
# `position` counts the episode's steps so far, and some of a `partial` one's are missing. The `waiting` rows from
# `oldest` to `last` still lack a whole window.
STREAM = np.dtype(
    [("last", "i8"), ("position", "i8"), ("reward", "f8"), ("oldest", "i8"), ("waiting", "i4"), ("partial", "?")],
    align=True,
)
EPISODE = np.dtype([("last", "i8"), ("length", "i8"), ("reward", "f8")])
# One append: the number of its `first` row, the ring's `head` after it, and the rule for windows.
APPEND = np.dtype([(name, "i8") for name in ("first", "head", "episodes", "length", "stride", "mode")])

# What a row's flags say: the episode is over for every agent, or at least for one.
ENDS_EPISODE, STOPS_RETURN = 1, 2
NO_ROW = -1
MODES = ("pad", "within", "across")
_PAD, _WITHIN = 0, 1

Links = Annotated[Array, reads(LINK)]
_Streams = Annotated[Array, writes(STREAM)]
_Append = Annotated[Array, writes(APPEND)]
_Keys = Annotated[Array, reads("i8", 1, "A")]


@kernel
def link_rows(
    links: Annotated[Array, writes(LINK)],
    streams: _Streams,
    episodes: Annotated[Array, writes(EPISODE)],
    appends: _Append,
    stream_of: Ints,
    keys: _Keys,
    ends: Bytes,
    rewards: Floats,
) -> None:
    """Rows below the head were evicted on arrival, and only count toward their episodes."""
    append, slots = appends[0], len(links)
    for i in range(len(keys)):
        stream, number = streams[stream_of[i]], append["first"] + i
        link, is_kept = links[number % slots], number >= append["head"]
        if is_kept:
            link["next"], link["previous"], link["chain"] = 0, 0, 0
        if keys[i] == 0:
            continue
        ends_episode = ends[i] & ENDS_EPISODE != 0
        if keys[i] & CUT or (keys[i] & RESET and stream["position"] > 0):
            stream["partial"] = (stream["partial"] or stream["position"] > 0) and not keys[i] & RESET
            stream["last"], stream["position"], stream["reward"] = -1, 0, 0.0
        elif keys[i] & RESET:
            stream["partial"] = False

        if is_kept:
            link["ends_episode"], link["stops_return"] = ends_episode, ends[i] & STOPS_RETURN != 0
            link["starts_window"] = stream["position"] % append["stride"] == 0
            link["chain"] = number % (2**31 - 1) + 1
            if stream["last"] >= append["head"]:
                before = links[stream["last"] % slots]
                before["next"] = link["previous"] = number - stream["last"]
                link["chain"] = before["chain"]

        stream["last"] = number
        stream["position"] += 1
        stream["reward"] += rewards[i]
        if ends_episode:
            if not stream["partial"]:
                episode = episodes[append["episodes"] % len(episodes)]
                episode["last"], episode["length"], episode["reward"] = number, stream["position"], stream["reward"]
                append["episodes"] += 1
            stream["position"], stream["reward"], stream["partial"] = 0, 0.0, False


@kernel
def forget_evicted_waiting(links: Links, streams: _Streams, chosen: Ints, head: int) -> None:
    """Recounts the waiting rows of the streams whose oldest were evicted."""
    for index in chosen:
        stream = streams[index]
        if stream["waiting"] and stream["oldest"] < head:
            number, stream["waiting"] = stream["last"], 0
            while number >= head:
                stream["oldest"] = number
                stream["waiting"] += 1
                back = links[number % len(links)]["previous"]
                number = number - back if back else -1


@helper
def _complete_oldest(links: Array, stream: np.void, row: int, windows: Array, completed: int) -> int:
    """The stream's oldest waiting row waits no more. Returns the new count of `windows`."""
    slot = stream["oldest"] % len(links)
    if links[slot]["starts_window"]:
        windows[0, completed], windows[1, completed] = slot, row
        completed += 1
    stream["oldest"] += links[slot]["next"]
    stream["waiting"] -= 1
    return completed


@kernel
def complete_windows(
    links: Links, streams: _Streams, appends: _Append, stream_of: Ints, windows: Annotated[Array, writes("i8", 2)]
) -> int:
    """For rows that were just linked. Writes each completed window's slot, and the row that completed it."""
    append, completed = appends[0], 0
    pads = append["mode"] == _PAD
    for i in range(max(append["head"] - append["first"], 0), len(stream_of)):
        stream, link = streams[stream_of[i]], links[(append["first"] + i) % len(links)]
        if link["previous"] == 0:  # The stream was cut.
            while stream["waiting"] and pads:
                completed = _complete_oldest(links, stream, NO_ROW, windows, completed)
            stream["waiting"] = 0
        if stream["waiting"] == 0:
            stream["oldest"] = append["first"] + i
        stream["waiting"] += 1
        while stream["waiting"] == append["length"] or (stream["waiting"] and link["ends_episode"] and pads):
            completed = _complete_oldest(links, stream, i, windows, completed)
        if link["ends_episode"] and append["mode"] == _WITHIN:
            stream["waiting"] = 0
    return completed


@kernel
def follow(links: Links, slots: Ints, stops: int, paths: Annotated[Array, writes("i8", 2)]) -> None:
    for i in range(len(slots)):
        paths[i, 0] = slots[i]
        prefetch(links, slots[i] * links.itemsize)
    # Step by step over the whole batch, so that the cache misses of different paths overlap.
    for step in range(1, paths.shape[1]):
        for i in range(len(slots)):
            slot, paths[i, step] = paths[i, step - 1], -1
            if slot < 0 or not links[slot]["next"]:
                continue
            if not stops & (links[slot]["ends_episode"] * ENDS_EPISODE | links[slot]["stops_return"] * STOPS_RETURN):
                slot += links[slot]["next"]
                paths[i, step] = slot = slot - len(links) if slot >= len(links) else slot
                prefetch(links, slot * links.itemsize)


@kernel
def find_last_rows(links: Links, numbers: Ints, lasts: IntsOut) -> None:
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


@kernel
def trace_back(links: Links, episodes: Annotated[Array, reads(EPISODE)], head: int, slots: IntsOut) -> int:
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
