"""Policy parameters, from a learner to its actors.

A tree travels as msgpack's own maps and lists. What those cannot say is a map with the key "$".
"""

import enum
import importlib.util
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..protocol.arrays import as_array
from ..protocol.columns import owned
from ..protocol.errors import InvalidRequest
from ..protocol.limits import MAX_NESTING, checked_name
from ..retry import Call, Reply
from .steps import Steps, ask_one, ask_those_up, checked_count


def publish(shards: int, name: str, tree: Any, floor: int = 0) -> Steps[int]:
    """`floor` is the highest version that this client has seen. The shards that know it may all be down."""
    path, message = _path(name), {"tree": _packed(tree, ()), "nonce": secrets.token_hex(8)}
    if shards > 1:  # A shard that was down has missed versions, and must not give out an old number.
        message["version"] = max(floor, *(yield from _versions(shards, path)).values()) + 1
    replies = yield from ask_those_up(shards, Call("PUT", path, message))
    return max(reply["version"] for reply in replies.values())


def fetch(shards: int, name: str, newer_than: int | None, floor: int = 0) -> Steps[tuple[int, Any] | None]:
    path, known, shard = _path(name), 0 if newer_than is None else checked_count(newer_than, "newer_than", -1), 0
    if shards > 1:
        versions = yield from _versions(shards, path)
        newest = max(versions.values())
        if newest <= known or newest < floor:
            return None
        shard = secrets.choice([shard for shard, version in versions.items() if version == newest])
    reply = yield from ask_one(shard, Call("GET", path, {"newer_than": known}))
    return (reply["version"], _unpacked(reply["tree"])) if "tree" in reply else None


def _path(name: str) -> str:
    return f"/v1/parameters/{checked_name(name)}"


def _versions(shards: int, path: str) -> Steps[dict[int, int]]:
    replies = yield from ask_those_up(shards, Call("GET", path, {"newer_than": 2**62}))
    return {shard: reply["version"] for shard, reply in replies.items()}


def _packed(node: Any, path: tuple[Any, ...]) -> Any:
    if len(path) > MAX_NESTING:
        raise InvalidRequest(f"the parameters are nested deeper than the limit of {MAX_NESTING}")
    if isinstance(node, Mapping):
        items = {key: _packed(value, (*path, key)) for key, value in node.items()}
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
