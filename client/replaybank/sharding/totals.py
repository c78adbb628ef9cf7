"""One buffer's settings and info over several servers."""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..protocol.errors import Conflict, InvalidRequest
from ..protocol.limits import parse_size
from ..protocol.messages import Info

_SUMMED = ("capacity", "size", "drawable", "blocks", "max_bytes")


def split_settings(message: dict[str, Any], shards: int) -> list[dict[str, Any]]:
    """Capacity and max_bytes are shared out. Every shard keeps the whole min_size, which the client applies."""
    totals = {key: message[key] for key in ("capacity", "max_bytes") if message.get(key) is not None}
    totals = {key: parse_size(total) if isinstance(total, str) else total for key, total in totals.items()}
    if not all(isinstance(total, numbers.Real) for total in totals.values()) or totals.get("capacity", 0) < shards:
        raise InvalidRequest(f"{shards} shards need a capacity of at least {shards}, and max_bytes as a size")
    if (message.get("min_size") or 0) > totals["capacity"]:
        raise InvalidRequest(f"min_size {message['min_size']} is above the capacity {totals['capacity']}")
    return [
        message
        | {key: (total + shards - 1 - shard) // shards for key, total in totals.items()}
        | {"shard": (shard, shards)}
        for shard in range(shards)
    ]


def merge_infos(infos: dict[int, Info], shards: int, *, checked: bool = True) -> Info:
    """Totals over the shards that answered. `shards` holds each one's own info, and None for those that did not."""
    parts = list(infos.values())
    for shard, info in infos.items():
        if checked and info["shard"] != [shard, shards]:
            made = "number {} of {}".format(*info["shard"]) if info["shard"] else "a buffer of its own"
            raise Conflict(
                f"server number {shard} of {shards} holds '{info['name']}' as {made}: "
                "give every client the same URLs in the same order"
            )
    merged = parts[0] | {key: _total(info[key] for info in parts) for key in _SUMMED}
    for key in ("bytes", "counters", "rates"):
        merged[key] = {name: _total(info[key][name] for info in parts) for name in merged[key]}
    merged |= {
        **{key: next((info[key] for info in parts if info["schema"]), None) for key in ("schema", "frames")},
        "generation": sum(info["generation"] for info in parts),
        "max_priority": max(info["max_priority"] or 0 for info in parts) or None,
        "max_body": min(info["max_body"] for info in parts),
        "waiting": [line for info in parts for line in info["waiting"]],
        "first_id": None,
        "shard": None,
        "shards": [infos.get(shard) for shard in range(shards)],
    }
    if "episodes" in merged:
        merged["episodes"] = _merge_episodes([info["episodes"] for info in parts])
    return merged


def _total(values: Iterable[Any]) -> Any:
    present = [value for value in values if value is not None]
    return sum(present) if present else None


def _merge_episodes(parts: list[Info]) -> Info:
    names = dict.fromkeys(name for part in parts for name in part["fields"])
    return {
        **{key: sum(part[key] for part in parts) for key in ("count", "recent", "steps")},
        **{key: _pool([(part["recent"], part[key]) for part in parts]) for key in ("return", "length")},
        "fields": {name: _pool([(part["steps"], part["fields"].get(name)) for part in parts]) for name in names},
    }


def _pool(summaries: list[tuple[int, Info | None]]) -> Info | None:
    """One summary from several, each with its count."""
    present = [(count, summary) for count, summary in summaries if summary]
    if not present:
        return None
    counts = [count for count, _ in present]
    means, stds, lows, highs = (np.array([part[key] for _, part in present]) for key in ("mean", "std", "min", "max"))
    mean = np.average(means, axis=0, weights=counts)
    std = np.sqrt(np.average(stds**2 + (means - mean) ** 2, axis=0, weights=counts))
    return {"mean": mean.tolist(), "std": std.tolist(), "min": lows.min(0).tolist(), "max": highs.max(0).tolist()}
