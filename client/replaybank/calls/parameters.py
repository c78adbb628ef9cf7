"""Policy parameters, from a learner to its actors.

A tree travels as msgpack's own maps and lists. What those cannot say is a map with the key "$".
"""

import enum
import importlib.util
import secrets
from typing import Any, NamedTuple

import numpy as np

from ..net.retry import Call, Reply
from ..protocol.arrays import as_array
from ..protocol.containers import nested_items, unwrapped
from ..protocol.errors import InvalidRequest
from ..protocol.limits import MAX_NESTING, checked_name
from ..protocol.rows.columns import owned
from .steps import Steps, ask_one, ask_those_up, checked_count


class Seen(NamedTuple):
    """A version, and the nonce of the request that published it."""

    version: int = 0
    nonce: str | None = None


class ParameterCalls:
    """Remembers the latest version of each name, so that versions go on rising when a server has lost its data."""

    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._seen: dict[str, Seen] = {}

    def publish(self, name: str, tree: Any) -> Steps[int]:
        path, nonce, known = _path(name), secrets.token_hex(8), self._seen.get(name, Seen()).version
        message = {"tree": _packed(tree, ()), "nonce": nonce}
        if self._shards > 1:  # A shard that was down has missed versions, and must not give out an old number.
            known = max(known, *(latest.version for latest in (yield from self._latest(path)).values()))
        replies = yield from ask_those_up(self._shards, Call("PUT", path, message | {"version": known + 1}))
        version = max(reply["version"] for reply in replies.values())
        self._seen[name] = Seen(version, nonce)
        return version

    def fetch(self, name: str, newer_than: int | None) -> Steps[tuple[int, Any] | None]:
        path, seen, shard = _path(name), self._seen.get(name, Seen()), 0
        known = 0 if newer_than is None else checked_count(newer_than, "newer_than", -1)
        call = Call("GET", path, {"newer_than": known})
        if self._shards == 1:
            reply = yield from ask_one(0, call)
            was_lost = _was_lost(seen, [_seen_in(reply)])
        else:
            by_shard = yield from self._latest(path)
            newest = max(latest.version for latest in by_shard.values())
            shard = secrets.choice([shard for shard, latest in by_shard.items() if latest.version == newest])
            # While a shard is down, it may be the one that has ours.
            was_lost = len(by_shard) == self._shards and _was_lost(seen, list(by_shard.values()))
            is_wanted = newest > known and newest >= seen.version
            reply = (yield from ask_one(shard, call)) if is_wanted and not was_lost else {}
        if was_lost:
            yield from ask_those_up(self._shards, Call("POST", f"{path}/renumber", {"version": seen.version + 1}))
            reply = yield from ask_one(shard, call)
        if "tree" not in reply:
            return None
        self._seen[name] = _seen_in(reply)
        return reply["version"], _unpacked(reply["tree"])

    def _latest(self, path: str) -> Steps[dict[int, Seen]]:
        replies = yield from ask_those_up(self._shards, Call("GET", path, {"newer_than": 2**62}))
        return {shard: _seen_in(reply) for shard, reply in replies.items()}


def _path(name: str) -> str:
    return f"/v1/parameters/{checked_name(name)}"


def _seen_in(reply: Reply) -> Seen:
    return Seen(reply["version"], reply.get("nonce"))


def _was_lost(seen: Seen, latest: list[Seen]) -> bool:
    """Whether the servers have begun to count again, from below a version that we had."""
    return seen not in latest and 0 < max(each.version for each in latest) <= seen.version


def _packed(node: Any, path: tuple[Any, ...]) -> Any:
    if len(path) > MAX_NESTING:
        raise InvalidRequest(f"the parameters are nested deeper than the limit of {MAX_NESTING}")
    node = unwrapped(node)
    if (named := nested_items(node)) is not None:
        items = {key: _packed(value, (*path, key)) for key, value in named.items()}
        if all(type(key) is str and key != "$" for key in items):
            return items
        return {"$": "dict", "items": [[_packed(_plain_key(key), path), value] for key, value in items.items()]}
    if isinstance(node, list | tuple):
        values = [_packed(value, (*path, index)) for index, value in enumerate(node)]
        return values if isinstance(node, list) else {"$": "tuple", "items": values}
    if node is None or type(node) in (bool, int, float, str, bytes):
        return node
    if hasattr(node, "detach") and str(node.dtype) == "torch.bfloat16":
        from ..integrations.torch import bits_of

        return {"$": "torch.bfloat16", "array": bits_of(node)}
    array = as_array(node, f"parameter '{'.'.join(map(str, path))}'")
    array = array.astype(array.dtype.name, copy=False)
    return {"$": "torch", "array": array} if hasattr(node, "detach") else array


def _plain_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    return key.item() if isinstance(key, np.generic) else key.value if isinstance(key, enum.Enum) else key


def _unpacked(node: Any) -> Any:
    match node:
        case np.ndarray():
            return owned(node)
        case list():
            return list(map(_unpacked, node))
        case {"$": "tuple", "items": items}:
            return tuple(map(_unpacked, items))
        case {"$": "dict", "items": items}:
            return dict(map(_unpacked, items))
        case {"$": "torch" | "torch.bfloat16"}:
            return _tensor(node)
        case dict():
            return {key: _unpacked(value) for key, value in node.items()}
    return node


def _tensor(node: Reply) -> Any:
    """An actor without PyTorch gets NumPy arrays, with bfloat16 widened exactly."""
    array, bfloat16 = owned(node["array"]), node["$"] == "torch.bfloat16"
    if importlib.util.find_spec("torch") is None:
        return np.array(array.astype(np.uint32) << 16, np.uint32).view(np.float32) if bfloat16 else array
    from ..integrations.torch import tensor_of

    return tensor_of(array, bfloat16=bfloat16)
