"""From what callers pass to checked NumPy arrays. `what` names the value in errors."""

import reprlib
from collections.abc import Iterator, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .containers import is_non_tensor, nested_items, unwrapped
from .errors import InvalidRequest
from .limits import MAX_PRIORITY

Array = NDArray[Any]
NO_NUMBERS = np.zeros(0, np.int64)

_CODES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
DTYPES: dict[str, np.dtype[Any]] = {np.dtype(code).name: np.dtype(code) for code in _CODES}
_NUMBERS = frozenset({bool, int, float})
_CONVERSION_ERRORS = (ValueError, TypeError, RuntimeError, OverflowError, LookupError)
_MAX_PRIORITY_BITS = np.array(MAX_PRIORITY).view(np.uint64).item()


def checked_dtype(dtype: Any, what: str) -> np.dtype[Any]:
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise InvalidRequest(f"{what} has dtype {reprlib.repr(dtype)}; use one of {', '.join(DTYPES)}")
    return DTYPES[dtype]


def as_array(value: Any, what: str) -> Array:
    """A numeric array from an array, scalar, sequence or tensor, without a copy where possible."""
    array = value
    if type(value) is not np.ndarray:
        try:
            array = np.asarray(_detached(value))
        except _CONVERSION_ERRORS:
            array = _read_item_by_item(value, what)
    dtype = array.dtype
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return array
    if dtype.kind == "O":
        array = _read_item_by_item(value, what)
        dtype = array.dtype
    if dtype.name in DTYPES:
        return array
    if dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.ndim and dtype.kind in "STU":
        raise InvalidRequest(f"{what} has strings where numbers belong; a text field holds one string for each row")
    raise InvalidRequest(f"{what} {_fault_of(array)}; expected booleans, or integers or floats of up to 64 bits")


def _fault_of(array: Array) -> str:
    if array.ndim == 0:
        return f"is {reprlib.repr(array.item())}"
    if array.dtype.kind == "O":
        for item in array.flat:
            if not isinstance(item, float | np.number | np.bool_) and not _is_64_bit_integer(item):
                return f"holds {reprlib.repr(item)}"
    return f"has dtype {array.dtype}"


def _is_64_bit_integer(item: Any) -> bool:
    return isinstance(item, int) and -(2**63) <= item < 2**64


def _detached(value: Any) -> Any:
    """NumPy cannot read a PyTorch tensor that has a gradient, lives on a GPU or is bfloat16."""
    if not hasattr(value, "detach"):
        return value
    if is_non_tensor(type(value)):
        return unwrapped(value)
    tensor = value.detach().cpu()
    return tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor


def _read_item_by_item(value: Any, what: str) -> Array:
    """The slow way, for what NumPy cannot read at once: enums, objects that are numbers, tensors among other items."""
    if isinstance(value, np.ndarray) and value.size == 0:
        return np.empty(value.shape)
    try:
        return np.asarray(_plain(value, what))
    except InvalidRequest:
        raise
    except _CONVERSION_ERRORS as error:
        raise InvalidRequest(f"{what} is not an array: {error}") from None


def _plain(value: Any, what: str) -> Any:
    """Nested lists of what NumPy can read."""
    value = unwrapped(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [item if type(item) in _NUMBERS else _plain(item, what) for item in value]
    kind = type(value).__name__
    if nested_items(value) is not None:
        raise InvalidRequest(
            f"{what} holds a {kind} where numbers belong; nested fields go in one dict, with a list for each field"
        )
    if isinstance(value, Set):
        raise InvalidRequest(f"{what} holds a {kind}, which has no order: pass a list")
    if isinstance(value, Iterator):
        raise InvalidRequest(f"{what} holds a {kind}, which can be read only once: pass a list")
    return _detached(value)


def cast(array: Array, dtype: np.dtype[Any], what: str) -> Array:
    """`array` as `dtype`. Floats may round to narrower floats; every other conversion must be exact."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if array.dtype.kind == dtype.kind == "f":
            changed = np.isinf(converted)
            if changed.any():
                changed &= np.isfinite(array)
        else:
            # The first test catches wrapped signs, the second integers that a float rounds.
            changed = (converted != array) | (converted.astype(array.dtype) != array)
    if changed.any():
        raise InvalidRequest(f"{what} stores {dtype}, which cannot hold {array[changed].flat[0]} ({array.dtype})")
    return converted


def checked_ids(value: Any) -> Array:
    """Ids as a contiguous int64 array of the shape given."""
    ids = as_array(value, "ids")
    if ids.size and (ids.dtype.kind != "i" or ids.itemsize != 8):
        cause = " (JAX narrows them unless x64 is on)" if ids.dtype == np.int32 else ""
        raise InvalidRequest(f"ids must be int64, not {ids.dtype}: pass them as they came{cause}")
    return np.ascontiguousarray(ids, np.int64)


def checked_positions(value: Any) -> Array:
    positions = as_array(value, "positions")
    if positions.size and positions.dtype.kind not in "iu":
        raise InvalidRequest(f"positions must be integers, not {positions.dtype}")
    return cast(positions, DTYPES["int64"], "a position").ravel()


def checked_mask(value: Any, what: str, count: int) -> Array:
    """One flag for each of `count` environments, from as many or from one for all."""
    mask = cast(as_array(value, what), DTYPES["bool"], what)
    if mask.shape not in ((), (count,)):
        raise InvalidRequest(f"{what} has shape {mask.shape}: give one flag, or one for each of {count} environments")
    return mask if mask.ndim else np.full(count, mask)


def no_priorities(name: str, kind: str) -> InvalidRequest:
    return InvalidRequest(f"buffer '{name}' is {kind}: for priorities create it as kind='prioritized'")


def checked_priorities(value: Any, count: int) -> Array:
    """A new float64 array of `count` valid priorities. A column of shape (count, 1) is accepted."""
    array = as_array(value, "priorities")
    if array.size != count or (array.ndim > 1 and len(array) != count):
        raise InvalidRequest(f"priorities have shape {array.shape}, but there are {count} rows: give one for each")
    priorities = array.astype(np.float64).reshape(count)
    # As unsigned integers, negative numbers and NaN lie above the limit too, so one pass clears the usual case.
    bits = priorities.view(np.uint64)
    if count and bits.item(bits.argmax()) > _MAX_PRIORITY_BITS:
        for position in np.flatnonzero(~((priorities >= 0) & (priorities <= MAX_PRIORITY))):
            raise InvalidRequest(
                f"priority {priorities[position]} (position {position}) is not between 0 and {MAX_PRIORITY:g}"
            )
    return priorities
