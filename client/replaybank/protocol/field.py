"""One field of a row: its shape and dtype."""

import math
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array, as_array, cast, checked_dtype
from .errors import InvalidRequest
from .limits import MAX_AXES, MAX_ROW_BYTES


@dataclass(frozen=True, init=False)
class Field:
    """What one row holds under a name: `Field((17,), "float32")`."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Any = (), dtype: Any = "float32") -> None:
        if not isinstance(dtype, str) or dtype.isalnum():  # NumPy evaluates strings that describe records.
            with suppress(TypeError, ValueError):
                dtype = np.dtype(dtype).name
        object.__setattr__(self, "shape", checked_shape(shape))
        object.__setattr__(self, "dtype", checked_dtype(dtype, "a field"))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def describe(self) -> dict[str, Any]:
        return {"dtype": self.dtype.name, "shape": list(self.shape)}

    def conform(self, value: Any, leading: tuple[int, ...], name: str) -> Array:
        """`value` as this field's dtype, refused unless its shape is `leading` followed by the field's."""
        what = f"field '{name}'"
        array = as_array(value, what)
        if array.shape != leading + self.shape:
            rows = f", so {leading[0]} rows have shape {leading + self.shape}" if leading else ""
            raise InvalidRequest(f"{what} has shape {array.shape}, but the buffer stores {self.shape}{rows}")
        return cast(array, self.dtype, what)


def checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = (shape,) if isinstance(shape, int | np.integer) else shape
    if (
        not isinstance(sizes, list | tuple)
        or len(sizes) > MAX_AXES
        or not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes)
        or math.prod(max(int(size), 1) for size in sizes) > MAX_ROW_BYTES
    ):
        raise InvalidRequest(
            f"{reprlib.repr(shape)} is not a shape of up to {MAX_AXES} axes and {MAX_ROW_BYTES:,} elements"
        )
    return tuple(map(int, sizes))


def infer_field(value: Any, name: str, *, batched: bool) -> Field:
    """The field that holds `value`, or with `batched` each row of it."""
    array = as_array(value, f"field '{name}'")
    return Field(array.shape[batched:], array.dtype)
