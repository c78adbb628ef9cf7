"""The info values that `Record` stores. None stands for a value that is not there."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...protocol.arrays import as_array
from ...protocol.errors import InvalidRequest

KeyPath = tuple[str, ...]


class InfoKeys:
    """The keys that were asked for, with their defaults."""

    def __init__(self, info_keys: Iterable[str] | Mapping[str, Any]) -> None:
        if isinstance(info_keys, Mapping):
            self._tree = dict(info_keys)
        else:
            self._tree = dict.fromkeys([info_keys] if isinstance(info_keys, str) else info_keys)
        self.defaults: dict[KeyPath, Any] = dict(_walk(self._tree, ()))

    def fill(self, value_at: Callable[[KeyPath], Any]) -> dict[str, Any]:
        """The keys, nested as they were given, with `value_at(path)` for each."""
        tree: dict[str, Any] = {}
        for path in self.defaults:
            branch = tree
            for key in path[:-1]:
                branch = branch.setdefault(key, {})
            branch[path[-1]] = value_at(path)
        return tree

    def or_default(self, value: Any, path: KeyPath) -> Any:
        if value is not None:
            return value
        if self.defaults[path] is None:
            example = "".join(f"{{'{key}': " for key in path) + "0.0" + "}" * len(path)
            raise InvalidRequest(
                f"this step's info has no '{'.'.join(path)}' (a value that came with a reset does not count): "
                f"give a default, as in info_keys={example}"
            )
        return self.defaults[path]


def _walk(branch: Mapping[str, Any], path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    for key, default in branch.items():
        if isinstance(default, Mapping):
            yield from _walk(default, (*path, key))
        else:
            yield (*path, key), default


def look_up(info: Any, path: KeyPath) -> Any:
    if info is None or not path:
        return info
    key, *below = _path_in(info, path)
    return look_up(info[key], tuple(below)) if key in info else None


def look_up_each(info: Any, path: KeyPath, count: int) -> list[Any]:
    """Each environment's value, from a list of infos, or from a dict of arrays that may have masks beside them."""
    if info is None:
        return [None] * count
    if is_listed(info):
        values = [look_up(one, path) for one in info]
    elif path:
        path = _path_in(info, path)
        values = look_up_each(info.get(path[0]), path[1:], count)
        if (mask := info.get(f"_{path[0]}")) is not None:
            present = as_array(mask, f"info '_{path[0]}'").tolist()
            values = [value if has else None for value, has in zip(values, present, strict=True)]
    elif isinstance(info, Mapping | str | bytes):
        values = [info] * count
    elif isinstance(info, np.ndarray) and info.dtype.kind == "U":
        values = info.tolist()
    else:
        array = as_array(info, "an info value")
        values = list(array) if array.ndim else [array] * count
    if len(values) != count:
        raise InvalidRequest(f"an info value has {len(values)} entries: give one for each of {count} environments")
    return values


def _path_in(info: Any, path: KeyPath) -> KeyPath:
    """`TimeLimit.truncated` is one key, and `episode.r` two."""
    if path[0] in info or not isinstance(path[0], str):
        return path
    return (*path[0].split(".", 1), *path[1:])


def is_listed(values: Any) -> bool:
    """Whether this is one object for each environment, and not a batch."""
    return isinstance(values, list) or (isinstance(values, np.ndarray) and values.dtype == object)
