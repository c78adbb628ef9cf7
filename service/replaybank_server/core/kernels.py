"""Compiling and caching numba kernels, and the two machine operations that they need."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_uncompiled: deque[tuple[Any, tuple[Any, ...]]] = deque()

i8, f8, flag = types.int64, types.float64, types.boolean


def reads(dtype: Any, axes: int = 1, layout: str = "C") -> Any:
    """An array argument that may be read-only, as a request's arrays are."""
    return types.Array(numba.from_dtype(np.dtype(dtype)), axes, layout, readonly=True)


def writes(dtype: Any, axes: int = 1, layout: str = "C") -> Any:
    return types.Array(numba.from_dtype(np.dtype(dtype)), axes, layout)


def kernel(*arguments: Any) -> Callable[[Function], Function]:
    """A function that `warm_up` compiles once, for exactly these argument types."""

    def register(function: Function) -> Function:
        options = {"error_model": "numpy", "no_cfunc_wrapper": True}
        try:
            dispatcher = numba.njit(function, cache=True, **options)
        except RuntimeError:  # No cache directory is writable, as on a read-only file system.
            dispatcher = numba.njit(function, **options)
        _uncompiled.append((dispatcher, arguments))
        return cast(Function, dispatcher)

    return register


def helper(function: Function) -> Function:
    """A function that only kernels call. It must lie in their file, or numba's cache would miss a change to it."""
    return cast(Function, numba.extending.register_jitable(error_model="numpy", forceinline=True)(function))


def warm_up(seconds: float) -> None:
    """Loads the kernels, in the order of their definition. What is not done in `seconds` goes on in a thread.

    That only happens on the first start after an install, and a kernel that is called early compiles on the spot.
    """
    _compile(time.monotonic() + seconds)
    if _uncompiled:
        threading.Thread(target=_compile, args=(float("inf"),), name="compile", daemon=True).start()


def _compile(deadline: float) -> None:
    while _uncompiled and time.monotonic() < deadline:
        dispatcher, arguments = _uncompiled.popleft()
        dispatcher.compile(arguments)
        dispatcher.disable_compile()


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
def prefetch(typing: Any, array: Any, at: Any) -> Any:
    """Starts loading the cache line at a byte offset, so that a batch's misses overlap."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(32)
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [_byte_at(context, builder, array, values[0], values[1]), word(0), word(3), word(1)])

    return types.void(array, i8), generate
