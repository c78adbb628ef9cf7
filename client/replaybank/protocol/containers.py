"""What other libraries' containers hold. Each is known by its interface, so that none of them is imported."""

import array
import dataclasses
import enum
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence, ValuesView
from types import SimpleNamespace
from typing import Any

import numpy as np

from .errors import InvalidRequest

Items = Mapping[Any, Any]
_Reader = Callable[[Any], Items | None]

_READ_AS_THEY_ARE = (str, bytes, bytearray, memoryview, list, tuple, range, array.array)


def named_items(container: Any) -> Items | None:
    """The items of whatever names them, such as a dict, a namedtuple, a dataclass or a DataFrame. Otherwise None."""
    return _reader_for(type(container))(container)  # type: ignore[arg-type]


def nested_items(value: Any) -> Items | None:
    """As `named_items`, for a value inside another. There a namedtuple is a tuple, and a DataFrame is an array."""
    if _is_positional(type(value)):  # type: ignore[arg-type]
        return None
    return named_items(value)


def unwrapped(value: Any) -> Any:
    """The plain value in an enum, a deque, a pandas column or a TensorDict's non-tensor entry. Others pass."""
    if isinstance(value, np.ndarray):
        is_boxed = value.ndim == 0 and value.dtype.kind in "OSTU"
        return value.item() if is_boxed else value
    unwrap = _unwrapper_for(type(value))  # type: ignore[arg-type]
    return value if unwrap is None else unwrap(value)


@functools.lru_cache(maxsize=256)
def _unwrapper_for(kind: type) -> Callable[[Any], Any] | None:
    if issubclass(kind, enum.Enum):
        return lambda member: member.value
    if is_non_tensor(kind):
        return lambda entry: entry.tolist()  # One value for each row, where `tensordict[key]` gives one for all.
    if hasattr(kind, "__array__"):
        return np.asarray if hasattr(kind, "to_numpy") else None  # pandas indexes by label.
    if issubclass(kind, Sequence | ValuesView) and not issubclass(kind, _READ_AS_THEY_ARE):
        return list
    return None


def is_non_tensor(kind: type) -> bool:
    """TensorDict keeps strings and other objects in wrappers that look like mappings or dataclasses."""
    return getattr(kind, "_is_non_tensor", False) is True


@functools.lru_cache(maxsize=256)
def _is_positional(kind: type) -> bool:
    if issubclass(kind, Mapping | np.ndarray | np.void):
        return False
    if hasattr(kind, "__array__") or hasattr(kind, "__array_interface__"):
        return True
    has_keys = hasattr(kind, "keys") or hasattr(kind, "get_keys")
    return issubclass(kind, tuple) or (hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not has_keys)


@functools.lru_cache(maxsize=256)
def _reader_for(kind: type) -> _Reader:
    if kind in (dict, OrderedDict):
        return lambda mapping: mapping
    if is_non_tensor(kind) or issubclass(kind, enum.Enum):
        return lambda value: None
    if issubclass(kind, Mapping) or getattr(kind, "_is_tensorclass", False):
        return lambda mapping: dict(mapping.items())  # A copy, since a defaultdict would make up a missing field.
    if issubclass(kind, np.ndarray | np.void):
        return _record_items
    if issubclass(kind, SimpleNamespace):
        return vars
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        names = kind._fields
        return lambda values: dict(zip(names, values))  # noqa: B905
    if dataclasses.is_dataclass(kind):
        return _attribute_reader([field.name for field in dataclasses.fields(kind)])
    if hasattr(kind, "__attrs_attrs__"):
        return _attribute_reader([attribute.name for attribute in kind.__attrs_attrs__])
    if hasattr(kind, "model_fields"):  # A pydantic model yields its items.
        return dict
    if hasattr(kind, "__getitem__"):
        return _keyed_items
    return lambda value: None


def _record_items(records: Any) -> Items | None:
    names = records.dtype.names
    return None if names is None else {name: records[name] for name in names}


def _attribute_reader(names: list[str]) -> _Reader:
    def read(instance: Any) -> Items:
        try:
            return {name: getattr(instance, name) for name in names}
        except AttributeError as error:
            raise InvalidRequest(f"field '{error.name}' of {type(instance).__name__} has no value: set it") from None

    return read


def _keyed_items(container: Any) -> Items | None:
    # In Tianshou's Batch, a field that is called "keys" hides the method.
    list_keys = getattr(container, "get_keys", None) or getattr(container, "keys", None)
    if not callable(list_keys):
        return None
    items = {}
    for key in list_keys():
        if key in items:
            raise InvalidRequest(f"two fields have the name '{key}'")
        items[key] = container[key]
    return items
