"""The arrays of an .npz or HDF5 file, read a few rows at a time."""

import math
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import numpy as np

from ..protocol.arrays import Array
from ..protocol.errors import InvalidRequest


class StoredArray(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    slices: Callable[[int], Iterator[Array]]  # Takes the number of rows in each.


def npz_names(archive: zipfile.ZipFile) -> list[str]:
    names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    if len(set(names)) != len(names):
        raise InvalidRequest("two of its arrays have the same name")
    return names


def npz_array(archive: zipfile.ZipFile, name: str) -> StoredArray:
    with archive.open(f"{name}.npy") as member:
        shape, _, dtype = _read_header(member)
        size = archive.getinfo(f"{name}.npy").file_size - member.tell()
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize != size:
        raise InvalidRequest(f"'{name}' is damaged: it has {size} bytes for {dtype} of shape {shape}")
    return StoredArray(shape, dtype, partial(_npz_slices, archive, name))


def read_npz_array(archive: zipfile.ZipFile, name: str) -> Array:
    shape, dtype, slices = npz_array(archive, name)
    return next(slices(max((1, *shape))), np.empty(0, dtype)).reshape(shape)


def _read_header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)
    return np.lib.format.read_array_header_2_0(member)


def _npz_slices(archive: zipfile.ZipFile, name: str, step: int) -> Iterator[Array]:
    with archive.open(f"{name}.npy") as member:
        shape, by_column, dtype = _read_header(member)
        if dtype.hasobject:
            raise InvalidRequest(f"'{name}' holds pickled objects, which are never loaded: save plain arrays")
        rows, *row_shape = shape or (1,)
        # In Fortran order a row is spread over the whole member.
        whole = np.frombuffer(member.read(), dtype).reshape(shape, order="F") if by_column else None
        for start in range(0, rows, step):
            sizes = (min(step, rows - start), *row_shape)
            if whole is None:
                yield np.frombuffer(member.read(math.prod(sizes) * dtype.itemsize), dtype).reshape(sizes)
            else:
                yield np.ascontiguousarray(whole[start : start + step])


def hdf5_arrays(h5py: Any, file: Any) -> dict[str, StoredArray]:
    arrays = {}

    def visit(name: str, node: Any) -> None:
        if not isinstance(node, h5py.Dataset):
            return
        if node.is_virtual or node.external:  # HDF5 fills in zeros where the other file is missing.
            raise InvalidRequest(f"'{name}' keeps its values in another file: copy them into this one")
        values = node.asstr("utf-8") if h5py.check_string_dtype(node.dtype) else node
        shape: Any = node.shape or ()
        arrays[name] = StoredArray(
            shape, node.dtype, lambda step: (values[start : start + step] for start in range(0, shape[0], step))
        )

    file.visititems(visit)
    return arrays
