"""The kernels that take blocks to and from their files, and check each on the way.

Files are read and not mapped: a mapped file that is cut short, or has a bad sector, would end the process.
"""

import os
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from replaybank.protocol.arrays import Array
from replaybank.protocol.blocks.frames import RAW_BLOCK
from replaybank.protocol.blocks.places import NOWHERE, OFFSET_BITS, OFFSET_MASK

from ...core.kernels import (
    Bytes,
    BytesOut,
    Ints,
    copy_bytes,
    helper,
    i8,
    kernel,
    reads,
    threaded_kernel,
    word_at,
    writes,
)
from ...core.storage.extents import EXTENT

# With this flag a read fails where it would have to wait for the disk. Only Linux has it.
NO_WAIT = getattr(os, "RWF_NOWAIT", 0)
SOUND, UNREAD, MISMATCH = 0, 1, 2
HEADER_BYTES = 4  # Of a block in an LZ4 frame.

# Small blocks that lie close together are read in one call.
_SMALL_BYTES = 2**13
_GAP_BYTES = 2**11
_RUN_BYTES = 2**16


@intrinsic
def _preadv(typing: Any, descriptor: Any, vector: Any, offset: Any, flags: Any) -> Any:
    """`vector` is one iovec: an address and a size."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        small, large = ir.IntType(32), ir.IntType(64)
        shape = ir.FunctionType(large, [small, large.as_pointer(), small, large, small])
        function = cgutils.get_or_insert_function(builder.module, shape, "preadv2" if NO_WAIT else "preadv")
        iovec = context.make_array(vector)(context, builder, values[1]).data
        arguments = [builder.trunc(values[0], small), iovec, small(1), values[2], builder.trunc(values[3], small)]
        return builder.call(function, arguments)

    return types.int64(i8, vector, i8, i8), generate


@helper
def _checksum(data: Array, start: int, size: int) -> int:
    """The sum of the 32-bit words, each times an odd number of its own. It compiles to vector instructions."""
    total, whole = np.uint64(size), size // 4
    for i in range(whole):
        total += np.uint64(word_at(data, start + 4 * i)) * np.uint64(np.uint32((2 * i + 1) * 0x9E3779B1))
    for at in range(start + 4 * whole, start + size):
        total = total * np.uint64(257) + np.uint64(data[at])
    return np.int64(total * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32))  # type: ignore[return-value]


@helper
def _fill(descriptor: int, offset: int, out: Array, at: int, size: int, flags: int, vector: Array) -> bool:
    while size:
        vector[0], vector[1] = out.ctypes.data + at, size
        received = _preadv(descriptor, vector, offset, flags)
        if received <= 0:
            return False
        offset, at, size = offset + received, at + received, size - received
    return True


@kernel
def line_up(
    data: Bytes, starts: Ints, extents: Annotated[Array, writes(EXTENT)], place: int, lined_up: BytesOut
) -> None:
    """Gives the extents that are NOWHERE places from `place` on, and checksums. Their bytes begin at `starts`.

    Unless `lined_up` is empty, it gets those bytes.
    """
    new = at = 0
    for i in range(len(extents)):
        extent = extents[i]
        if extent["place"] == NOWHERE:
            extent["place"], extent["checksum"] = place + at, _checksum(data, starts[new], extent["size"])
            if len(lined_up):
                copy_bytes(lined_up, at, data, starts[new], extent["size"])
            new, at = new + 1, at + extent["size"]


@threaded_kernel
def read_extents(
    extents: Annotated[Array, reads(EXTENT)],
    order: Ints,
    numbers: Ints,
    descriptors: Ints,
    flags: int,
    framed_bytes: int,
    out: BytesOut,
) -> tuple[int, int]:
    """Puts the blocks one after another, with zeros for one that is NOWHERE. Returns how it went, and for which.

    `order` sorts them by place, and `numbers` are the files', ascending. With `framed_bytes`, the size of a decoded
    block, each gets the header that it has in an LZ4 frame.
    """
    starts, at = np.empty(len(extents), np.int64), 0
    for i in range(len(extents)):
        size = int(extents[i]["size"])
        if framed_bytes:
            for byte in range(HEADER_BYTES):
                out[at + byte] = (size | RAW_BLOCK * (size == framed_bytes)) >> 8 * byte & 0xFF
            at += HEADER_BYTES
        starts[i], at = at, at + size

    run, vector = np.empty(_RUN_BYTES, np.uint8), np.empty(2, np.int64)
    file = run_start = run_stop = 0
    for turn in range(len(order)):
        i = order[turn]
        place, size = extents[i]["place"], int(extents[i]["size"])
        if place == NOWHERE:
            out[starts[i] : starts[i] + size] = 0
            continue
        while file < len(numbers) and numbers[file] < place >> OFFSET_BITS:
            file += 1
        if file == len(numbers) or numbers[file] != place >> OFFSET_BITS:
            return UNREAD, i
        if size < _SMALL_BYTES and place + size > run_stop:
            run_start, run_stop = place, place + size
            for later in order[turn + 1 :]:
                stop = extents[later]["place"] + extents[later]["size"]
                if extents[later]["place"] > run_stop + _GAP_BYTES or stop > run_start + _RUN_BYTES:
                    break
                run_stop = max(run_stop, stop)
            if not _fill(descriptors[file], place & OFFSET_MASK, run, 0, run_stop - run_start, flags, vector):
                run_stop = 0  # This block may be whole all the same.
        if place + size <= run_stop:
            copy_bytes(out, starts[i], run, place - run_start, size)
        elif not _fill(descriptors[file], place & OFFSET_MASK, out, starts[i], size, flags, vector):
            return UNREAD, i
        if _checksum(out, starts[i], size) != extents[i]["checksum"]:
            return MISMATCH, i
    return SOUND, 0
