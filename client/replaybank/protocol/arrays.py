"""From what callers pass to checked NumPy arrays. `what` names the value in errors."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InvalidRequest
from .limits import MAX_PRIORITY

Array = NDArray[Any]

_CODES = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
DTYPES: dict[str, np.dtype[Any]] = {np.dtype(code).name: np.dtype(code) for code in _CODES}
_MAX_PRIORITY_BITS = np.array(MAX_PRIORITY).view(np.uint64).item()


def checked_dtype(dtype: Any, what: str) -> np.dtype[Any]:
    if not isinstance(dtype, str) or dtype not in DTYPES:
        raise InvalidRequest(f"{what} has dtype {reprlib.repr(dtype)}; use one of {', '.join(DTYPES)}")
    return DTYPES[dtype]


def as_array(value: Any, what: str) -> Array:
    """A numeric array from an array, scalar, list or tensor, without a copy where possible."""
    if type(value) is not np.ndarray:
        try:
            value = np.asarray(_detached(value))
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            raise InvalidRequest(f"{what} is not an array: {error}") from None
    dtype = value.dtype
    if dtype.kind in "biuf" and dtype.itemsize <= 8:
        return value
    if dtype.name == "bfloat16":
        return value.astype(np.float32)
    found = f"is {reprlib.repr(value.item())}" if value.ndim == 0 else f"has dtype {dtype}"
    raise InvalidRequest(f"{what} {found}; expected booleans, or integers or floats of up to 64 bits")


def _detached(value: Any) -> Any:
    """NumPy cannot read a PyTorch tensor that has a gradient, lives on a GPU or is bfloat16."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return value.float() if str(value.dtype) == "torch.bfloat16" else value
    if isinstance(value, list) and value and hasattr(value[0], "detach"):
        return [_detached(item) for item in value]
    return value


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
        raise InvalidRequest(
            f"ids must be int64, not {ids.dtype}: pass them as they came (JAX narrows them unless x64 is on)"
        )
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


def require_prioritized(name: str, kind: str) -> None:
    if kind != "prioritized":
        raise InvalidRequest(f"buffer '{name}' is {kind}: for priorities create it as kind='prioritized'")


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
