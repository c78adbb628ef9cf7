"""One field of a row: its shape and dtype."""

import math
import reprlib
from array import ArrayType
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import DTYPES, Array, as_array, cast, checked_dtype
from ..containers import unwrapped
from ..errors import InvalidRequest
from ..limits import MAX_AXES, MAX_ROW_BYTES

_TEXT = {"str": str, "bytes": bytes}


@dataclass(frozen=True, init=False)
class Field:
    """What one row holds under a name: `Field((17,), "float32")`.

    The length may vary from row to row: `Field((None,), "int32")`, `Field(dtype=str)` and `Field(dtype=bytes)`.
    """

    shape: tuple[int, ...]  # Without the axis that varies.
    dtype: np.dtype[Any]
    varies: bool
    text: str | None  # "str" or "bytes", which are stored like arrays of uint8.

    def __init__(self, shape: Any = (), dtype: Any = "float32") -> None:
        if not isinstance(dtype, str) or dtype.isalnum():  # NumPy evaluates strings that describe records.
            with suppress(TypeError, ValueError):
                dtype = np.dtype(dtype).name
        text = dtype if isinstance(dtype, str) and dtype in _TEXT else None
        open_axis = isinstance(shape, list | tuple) and len(shape) > 0 and shape[0] is None
        fixed_axes = shape[1:] if open_axis else shape
        if isinstance(fixed_axes, list | tuple) and any(size is None for size in fixed_axes):
            raise InvalidRequest(
                f"only a field's first axis can vary in length, unlike in {reprlib.repr(shape)}: "
                "move the axis that varies to the front, and pad or flatten any other"
            )
        sizes = checked_shape(fixed_axes)
        if text and (sizes or open_axis):
            raise InvalidRequest(f"a {text} field holds one value of any length: leave out the shape {shape}")
        if open_axis and 0 in sizes:
            raise InvalidRequest(f"a field whose length varies cannot have an axis of size 0, as in {shape}")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", DTYPES["uint8"] if text else checked_dtype(dtype, "a field"))
        object.__setattr__(self, "varies", bool(open_axis or text))
        object.__setattr__(self, "text", text)

    def __repr__(self) -> str:
        description = self.describe()
        return f"Field({tuple(description['shape'])}, {description['dtype']!r})"

    @property
    def nbytes(self) -> int:
        """Of a value or, where the length varies, of one of its items."""
        return math.prod(self.shape) * self.dtype.itemsize

    def describe(self) -> dict[str, Any]:
        if self.text:
            return {"dtype": self.text, "shape": []}
        return {"dtype": self.dtype.name, "shape": [None] * self.varies + list(self.shape)}

    def conform(self, value: Any, leading: tuple[int, ...], name: str) -> Array:
        """`value` as this field's dtype, refused unless its shape is `leading` followed by the field's."""
        what = f"field '{name}'"
        try:
            array = as_array(value, what)
        except InvalidRequest:
            if leading and self.shape and _is_ragged(unwrapped(value)):
                raise InvalidRequest(f"{what} has rows of unequal length{self._hint_at_varying()}") from None
            raise
        if array.shape != leading + self.shape:
            rows = f", so {leading[0]} rows have shape {leading + self.shape}" if leading else ""
            found = array.shape[len(leading) :]
            if (
                array.shape[: len(leading)] == leading
                and len(found) == len(self.shape) > 0
                and found[1:] == self.shape[1:]
            ):
                rows += self._hint_at_varying()
            raise InvalidRequest(f"{what} has shape {array.shape}, but the buffer stores {self.shape}{rows}")
        return array if array.dtype == self.dtype else self._cast(array, what)

    def _cast(self, array: Array, what: str) -> Array:
        try:
            return cast(array, self.dtype, what)
        except InvalidRequest as error:
            if array.dtype.kind != "f" or self.dtype.kind == "f":
                raise
            as_float = Field(self.describe()["shape"], "float32")
            raise InvalidRequest(
                f"{error}; if it is meant for floats, create the buffer again with {as_float} in its schema, "
                "or with a float as the first value (0.0, not 0)"
            ) from None

    def _hint_at_varying(self) -> str:
        return f"; if its length varies, declare it as Field({(None, *self.shape[1:])}, '{self.dtype}')"

    def to_bytes(self, value: Any, name: str) -> bytes:
        """One value of a field whose length varies."""
        what = f"field '{name}'"
        if self.text == "str" and isinstance(value, str):
            try:
                return value.encode()
            except UnicodeEncodeError as error:
                raise InvalidRequest(f"{what} is not valid text: {error}") from None
        if self.text == "bytes" and isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if self.text:
            if isinstance(plain := unwrapped(value), str | bytes) and plain is not value:
                return self.to_bytes(plain, name)
            raise InvalidRequest(f"{what} stores {self.text}, not {type(value).__name__}")
        array = as_array(value, what)
        if array.shape != (0,) and (array.ndim == 0 or array.shape[1:] != self.shape):
            raise InvalidRequest(f"{what} has shape {array.shape}, but the buffer stores {(None, *self.shape)}")
        return (array if array.dtype == self.dtype else self._cast(array, what)).tobytes()

    def from_bytes(self, data: memoryview) -> Any:
        if self.text:
            return str(data, errors="replace") if self.text == "str" else bytes(data)
        return np.frombuffer(bytearray(data), self.dtype).reshape(-1, *self.shape)


def checked_shape(shape: Any) -> tuple[int, ...]:
    sizes = (shape,) if isinstance(shape, int | np.integer) else shape
    if not isinstance(sizes, list | tuple) or not all(isinstance(size, int | np.integer) for size in sizes):
        fault = "give a tuple of integers, or () for a scalar"
    elif len(sizes) > MAX_AXES:
        fault = f"{len(sizes)} axes are over the limit of {MAX_AXES}"
    elif any(size < 0 for size in sizes):
        fault = "sizes cannot be negative; in a Field, a length that varies is None"
    elif math.prod(max(int(size), 1) for size in sizes) > MAX_ROW_BYTES:
        fault = f"it is over the limit of {MAX_ROW_BYTES:,} elements"
    else:
        return tuple(map(int, sizes))
    raise InvalidRequest(f"{reprlib.repr(shape)} is not a shape: {fault}")


def infer_field(value: Any, name: str, *, batched: bool) -> Field:
    """The field that holds `value`, or with `batched` each row of it. Rows of unequal length make the length vary."""
    what = f"field '{name}'"
    first = unwrapped(value[0]) if batched and _is_listed(value) and len(value) else value
    if isinstance(first, str | bytes | bytearray):
        return Field((), "str" if isinstance(first, str) else "bytes")
    if batched and _is_ragged(value):
        rows = [array for row in value if (array := as_array(row, what)).size] or [as_array(first, what)]
        return Field((None, *rows[0].shape[1:]), np.result_type(*{row.dtype for row in rows}))
    array = as_array(value, what)
    return Field(array.shape[batched:], array.dtype)


def length_of(value: Any) -> int | None:
    """Along the first axis. A scalar or a string has none."""
    value = unwrapped(value)
    if isinstance(value, list | tuple | range | ArrayType):
        return len(value)
    shape = getattr(value, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape else None


def _is_listed(value: Any) -> bool:
    """Whether each row is an object of its own."""
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and value.dtype.kind in "OSTU"
    return isinstance(value, list | tuple)


def _is_ragged(value: Any) -> bool:
    return _is_listed(value) and len(set(map(length_of, value)) - {None}) > 1
