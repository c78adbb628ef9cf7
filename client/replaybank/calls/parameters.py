"""Policy parameters, from a learner to its actors.

A tree travels as msgpack's own maps and lists. What those cannot say is a map with the key "$".
"""

import enum
import importlib.util
import secrets
from typing import Any, NamedTuple

import numpy as np

from ..protocol.arrays import as_array
from ..protocol.containers import nested_items, unwrapped
from ..protocol.errors import InvalidRequest
from ..protocol.limits import MAX_NESTING, checked_name
from ..protocol.messages import Fetch, Fetched, Publish, Renumber
from ..protocol.rows.columns import owned
from .call import Call, Steps, checked_count


class Seen(NamedTuple):
    """A version, and the nonce of the request that published it."""

    version: int = 0
    nonce: str | None = None

    @classmethod
    def of(cls, reply: Fetched) -> "Seen":
        return cls(reply["version"], reply.get("nonce"))


class ParameterCalls:
    """Remembers the latest version of each name, so that versions go on rising when a server has lost its data."""

    def __init__(self) -> None:
        self._seen: dict[str, Seen] = {}

    def publish(self, name: str, tree: Any) -> Steps[int]:
        path, nonce, tree = _path(name), secrets.token_hex(8), _packed(tree, ())
        highest = yield from self._highest_version(path, self._seen.get(name, Seen()))
        version = yield from self._store(Call("PUT", path, Publish(tree=tree, nonce=nonce, version=highest + 1)))
        self._seen[name] = Seen(version, nonce)
        return version

    def fetch(self, name: str, newer_than: int | None) -> Steps[tuple[int, Any] | None]:
        path, seen = _path(name), self._seen.get(name, Seen())
        known = 0 if newer_than is None else checked_count(newer_than, "newer_than", -1)
        reply, is_lost = yield from self._look(path, known, seen)
        if is_lost:
            yield from self._store(Call("POST", f"{path}/renumber", Renumber(version=seen.version + 1)))
            reply, _ = yield from self._look(path, known, seen)
        if "tree" not in reply:
            return None
        self._seen[name] = Seen.of(reply)
        return reply["version"], _unpacked(reply["tree"])

    def _highest_version(self, path: str, seen: Seen) -> Steps[int]:
        yield from ()  # One server knows its own.
        return seen.version

    def _store(self, call: Call) -> Steps[int]:
        return (yield call)["version"]

    def _look(self, path: str, newer_than: int, seen: Seen) -> Steps[tuple[Fetched, bool]]:
        """The latest, and whether the version that we have `seen` was lost."""
        reply = yield Call("GET", path, Fetch(newer_than=newer_than))
        return reply, was_lost(seen, [Seen.of(reply)])


def was_lost(seen: Seen, latest: list[Seen]) -> bool:
    """Whether the servers have begun to count again, from below a version that we had."""
    return seen not in latest and 0 < max(each.version for each in latest) <= seen.version


def _path(name: str) -> str:
    return f"/v1/parameters/{checked_name(name)}"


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
        import torch

        return {"$": "torch.bfloat16", "array": node.detach().cpu().view(torch.int16).numpy()}  # NumPy has none.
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


def _tensor(node: dict[str, Any]) -> Any:
    """An actor without PyTorch gets NumPy arrays, with bfloat16 widened exactly."""
    array, bfloat16 = owned(node["array"]), node["$"] == "torch.bfloat16"
    if importlib.util.find_spec("torch") is None:
        return np.array(array.astype(np.uint32) << 16, np.uint32).view(np.float32) if bfloat16 else array
    import torch

    return torch.from_numpy(array).view(torch.bfloat16) if bfloat16 else torch.from_numpy(array)
