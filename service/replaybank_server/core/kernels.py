"""Compiling and caching numba kernels, and the machine operations that they need."""

import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, cast, get_args

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from replaybank.protocol.arrays import Array

Function = TypeVar("Function", bound=Callable[..., Any])

_unloaded: deque[Callable[[], Any]] = deque()

i8, flag = types.int64, types.boolean
_SCALARS = {int: i8, float: types.float64, bool: flag}


def reads(dtype: Any, axes: int = 1, layout: str = "C") -> Any:
    """An array argument that may be read-only, as a request's arrays are."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), axes, layout, readonly=True)


def writes(dtype: Any, axes: int = 1, layout: str = "C") -> Any:
    return types.Array(numba.from_dtype(np.dtype(dtype)), axes, layout)


Ints = Annotated[Array, reads("i8")]
IntsOut = Annotated[Array, writes("i8")]
Floats = Annotated[Array, reads("f8")]
FloatsOut = Annotated[Array, writes("f8")]
Bytes = Annotated[Array, reads("u1")]
BytesOut = Annotated[Array, writes("u1")]
Bools = Annotated[Array, reads("?")]
BoolsOut = Annotated[Array, writes("?")]


def kernel(function: Function, releases_gil: bool = False) -> Function:
    """Compiled once, for exactly the types that its arguments are annotated with, by `warm_up` or at its first call."""
    compiled = functools.cache(lambda: _compile(function, releases_gil))
    _unloaded.append(compiled)
    return cast(Function, lambda *values: compiled()(*values))


def threaded_kernel(function: Function) -> Function:
    """A kernel beside which the event loop goes on."""
    return kernel(function, releases_gil=True)


def _compile(function: Any, releases_gil: bool) -> Any:
    hints = [hint for name, hint in function.__annotations__.items() if name != "return"]
    arguments = tuple(get_args(hint)[1] if get_args(hint) else _SCALARS[hint] for hint in hints)
    options = {"error_model": "numpy", "no_cfunc_wrapper": True, "nogil": releases_gil}
    try:
        return numba.njit([arguments], cache=True, **options)(function)
    except (RuntimeError, OSError):  # No cache directory is writable, or its disk is full.
        return numba.njit([arguments], **options)(function)


def helper(function: Function) -> Function:
    """A function that only kernels call. It must lie in their file, or numba's cache would miss a change to it."""
    return cast(Function, numba.extending.register_jitable(error_model="numpy", forceinline=True)(function))


def warm_up(seconds: float) -> None:
    """Loads the cached kernels. On the first start, what is not compiled in `seconds` goes on in a thread."""
    _load(time.monotonic() + seconds)
    if _unloaded:
        threading.Thread(target=_load, args=(float("inf"),), name="compile", daemon=True).start()


def _load(deadline: float) -> None:
    while _unloaded and time.monotonic() < deadline:
        _unloaded.popleft()()


def _byte_at(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    return builder.gep(builder.bitcast(data, cgutils.voidptr_t), [offset])


@intrinsic
def copy_bytes(typing: Any, target: Any, target_at: Any, source: Any, source_at: Any, size: Any) -> Any:
    """memcpy between arrays at byte offsets, unchecked. numba's slice assignment is several times slower."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to = _byte_at(context, builder, target, values[0], values[1])
        cgutils.raw_memcpy(builder, to, _byte_at(context, builder, source, values[2], values[3]), values[4], 1)

    return types.void(target, i8, source, i8, i8), generate


@intrinsic
def same_bytes(typing: Any, one: Any, one_at: Any, other: Any, other_at: Any, size: Any) -> Any:
    """memcmp between arrays at byte offsets, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shape = ir.FunctionType(ir.IntType(32), [cgutils.voidptr_t, cgutils.voidptr_t, ir.IntType(64)])
        memcmp = cgutils.get_or_insert_function(builder.module, shape, "memcmp")
        starts = [_byte_at(context, builder, one, *values[:2]), _byte_at(context, builder, other, *values[2:4])]
        return builder.icmp_signed("==", builder.call(memcmp, [*starts, values[4]]), ir.IntType(32)(0))

    return flag(one, i8, other, i8, i8), generate


@intrinsic
def word_at(typing: Any, array: Any, at: Any) -> Any:
    """The uint32 at a byte offset, unchecked and unaligned."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _byte_at(context, builder, array, values[0], values[1])
        return builder.load(builder.bitcast(address, ir.IntType(32).as_pointer()), align=1)

    return types.uint32(array, i8), generate


@intrinsic
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Starts loading the cache line at a byte offset, so that a batch's misses overlap."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [_byte_at(context, builder, array, values[0], values[1]), word(0), word(3), word(1)])

    return types.void(array, i8), generate
