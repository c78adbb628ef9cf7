"""Nested containers as flat, dotted names, and back."""

import operator
import reprlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..containers import named_items, nested_items, unwrapped
from ..errors import InvalidRequest
from ..limits import MAX_FIELD_NAME, MAX_NESTING

# One step down a tree: a dict key, or a tuple index wrapped as (index,).
Step = str | int | tuple[int]
Path = tuple[Step, ...]
IsLeaf = Callable[[str, Any], bool]
Leaves = dict[str, tuple[Path, Any]]

_SCALARS = frozenset({bool, int, float, str, bytes, np.bool_, np.int64, np.float32, np.float64})


def name_of(path: Path) -> str:
    return ".".join(str(step[0] if isinstance(step, tuple) else step) for step in path)


def flatten(tree: Any, is_leaf: IsLeaf = lambda name, branch: False, by_name: Container[str] = ()) -> Leaves:
    """Each leaf's path and value by name. Containers that hold no field are left out.

    `is_leaf` can declare a container to be a value. At the names in `by_name`, as at the top, even a namedtuple or a
    DataFrame is read by its items' names.
    """
    items = named_items(tree)
    if items is None:
        raise InvalidRequest(f"expected a dict of fields, or a namedtuple, dataclass or the like, {_unnamed(tree)}")
    found: Leaves = {}
    for name, path, value in _walk(items, "", (), is_leaf, by_name):
        if name in found:
            raise InvalidRequest(f"two fields have the name '{name}'")
        found[name] = path, value
    return found


def _unnamed(tree: Any) -> str:
    found = f"but got {type(tree).__name__}"
    if isinstance(tree, list | tuple) and tree and named_items(tree[0]) is not None:
        return (
            f"{found} of {type(tree[0]).__name__}: pass them one at a time, or as one dict with a list for each field"
        )
    return f"{found}, which has no named items: give each value a name, as in {{'obs': ..., 'action': ...}}"


def _walk(
    branch: Any, prefix: str, path: Path, is_leaf: IsLeaf, by_name: Container[str]
) -> Iterator[tuple[str, Path, Any]]:
    if len(path) >= MAX_NESTING:
        raise InvalidRequest(f"field '{prefix[:-1]}' is nested deeper than the limit of {MAX_NESTING}")
    is_tuple = isinstance(branch, tuple)
    for key, value in enumerate(branch) if is_tuple else branch.items():
        if type(key) is not str:
            key = _checked_key(key)
        step: Step = (int(key),) if is_tuple else key
        name, here = f"{prefix}{key}", (*path, step)
        if type(value) in _SCALARS or (type(value) is np.ndarray and value.dtype.kind in "biuf"):
            yield name, here, value
            continue
        inner: Any = named_items(value) if name in by_name else None
        if inner is None:
            value = unwrapped(value)
            inner = value if isinstance(value, tuple) else nested_items(value)
        if inner is not None and not is_leaf(name, value):
            yield from _walk(inner, name + ".", here, is_leaf, by_name)
        elif not holds_no_field(value):
            yield name, here, value


def _checked_key(key: Any) -> str | int:
    plain = unwrapped(key)
    if isinstance(plain, str):
        return str.__str__(plain)
    if isinstance(plain, int | np.integer):
        return int(plain)
    raise InvalidRequest(f"field names are strings or integers, not {reprlib.repr(key)}")


def holds_no_field(value: Any, depth: int = 0) -> bool:
    """Whether `value` has nothing but empty dicts, as the infos of several steps may. An empty list is a value."""
    if depth > MAX_NESTING:
        return False
    items = nested_items(value)
    if items is not None:
        return all(holds_no_field(item, depth + 1) for item in items.values())
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    return isinstance(value, list | tuple) and len(value) > 0 and all(holds_no_field(item, depth + 1) for item in value)


def checked_path(name: Any, steps: Any) -> Path:
    """The path of a field that came over the wire. Without `steps`, each dot in the name is a level of dicts."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_FIELD_NAME:
        raise InvalidRequest(f"field names have 1 to {MAX_FIELD_NAME} characters, unlike {reprlib.repr(name)}")
    if steps is None:
        steps = name.split(".")
    if not isinstance(steps, list | tuple) or not 0 < len(steps) <= MAX_NESTING:
        raise InvalidRequest(f"field '{name}' must be nested 1 to {MAX_NESTING} levels deep")
    path = tuple(tuple(step) if isinstance(step, list) else step for step in steps)
    if not all(map(_is_step, path)) or isinstance(path[0], tuple) or name_of(path) != name:
        raise InvalidRequest(f"field '{name}' cannot have the path {reprlib.repr(steps)}")
    return path


def _is_step(step: Any) -> bool:
    if isinstance(step, tuple):
        return len(step) == 1 and type(step[0]) is int and 0 <= step[0] < 2**16
    return type(step) is str or (type(step) is int and abs(step) < 2**63)


class Structure:
    """The branches of a tree, ready to take new leaves."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._root: dict[Step, Any] = {}
        for path in paths:
            branch = self._root
            for step in path:
                if not isinstance(branch, dict) or (branch and _is_tuple(branch) != isinstance(step, tuple)):
                    raise InvalidRequest(f"field '{name_of(path)}' lies inside another field")
                parent, branch = branch, branch.setdefault(step, {})
            if branch:
                raise InvalidRequest(f"field '{name_of(path)}' has other fields inside it")
            parent[path[-1]] = name_of(path)
        self._is_flat = all(type(node) is str for node in self._root.values())

    def picker(self, names: Iterable[str]) -> Callable[[Any], Sequence[Any] | None]:
        """A quick way to the named leaves of a tree with exactly these branches. It gives None for any other tree."""
        branches: list[tuple[int, Any, type, int]] = []
        places: dict[str, tuple[int, Any]] = {}
        nodes = [self._root]
        for parent, branch in enumerate(nodes):
            for step, node in branch.items():
                key = step[0] if isinstance(step, tuple) else step
                if type(node) is str:
                    places[node] = parent, key
                else:
                    nodes.append(node)
                    branches.append((parent, key, tuple if _is_tuple(node) else dict, len(node)))
        leaves, size = [places[name] for name in names], len(self._root)
        flat = operator.itemgetter(*(key for _, key in leaves)) if not branches and size > 1 else None

        def pick(tree: Any) -> Sequence[Any] | None:
            if type(tree) is not dict:
                tree = named_items(tree)
                if tree is None:
                    return None
            if len(tree) != size:
                return None
            try:
                if flat:
                    return flat(tree)
                found = [tree]
                for parent, key, kind, length in branches:
                    node = found[parent][key]
                    if type(node) is not kind:
                        node = _as_branch(node, kind)
                        if node is None:
                            return None
                    if len(node) != length:
                        return None
                    found.append(node)
                return [found[parent][key] for parent, key in leaves]
            except LookupError:
                return None

        return pick

    def fill(self, values: Mapping[str, Any]) -> dict[Any, Any]:
        """The tree with `values[name]` at each leaf."""
        if self._is_flat:
            return {key: values[name] for key, name in self._root.items()}
        return _filled(self._root, values)


def _as_branch(node: Any, kind: type) -> Any:
    if kind is dict:
        return named_items(node)
    return node if isinstance(node, tuple) else None


def _is_tuple(branch: dict[Step, Any]) -> bool:
    return isinstance(next(iter(branch), None), tuple)


def _filled(branch: dict[Any, Any], values: Mapping[str, Any]) -> Any:
    items = {step: values[node] if type(node) is str else _filled(node, values) for step, node in branch.items()}
    if _is_tuple(branch):
        return tuple(items.get((index,), {}) for index in range(max(branch)[0] + 1))
    return items
