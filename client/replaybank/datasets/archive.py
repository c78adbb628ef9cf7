"""Our own .npz form. docs/datasets.md describes it."""

import itertools
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any
from urllib.parse import quote

import numpy as np

from ..protocol.arrays import Array
from ..protocol.errors import InvalidRequest
from ..protocol.schema.field import Field
from ..protocol.schema.schema import Schema
from .source import Part, Source
from .stored_arrays import read_npz_array

HEADER = "replaybank"
VERSION = 1
_SAMPLES = 8
_SAMPLE_BYTES = 2**11
_WORTH_IT = 0.6


def write_archive(file: IO[bytes], source: Source, parts: Iterable[Part]) -> int:
    """Returns the number of rows."""
    schema, sizes = source.schema, list[int]()
    with zipfile.ZipFile(file, "w", compresslevel=1) as archive:
        for number, part in enumerate(parts):
            assert schema is not None
            _write(archive, f"{number}/streams", part.streams, compress=True)
            if part.priorities is not None:
                _write(archive, f"{number}/priorities", part.priorities, compress=False)
            for name, column in schema.columns.items():
                values = part.values[name]
                if column.field.varies:
                    values, lengths = _join(values, column.field, name)
                    _write(archive, _key(number, "lengths", name), lengths, compress=True)
                _write(archive, _key(number, "rows", name), values, compress=_shrinks(values))
            sizes.append(len(part.streams))
        header = {
            "version": VERSION,
            "settings": source.settings,
            "schema": schema.describe() if schema else None,
            "max_priority": source.max_priority,
            "shards": source.shards,
            "parts": sizes,
        }
        _write(archive, HEADER, np.array(json.dumps(header)), compress=True)
    return sum(sizes)


def read_archive(archive: zipfile.ZipFile) -> Source:
    header = json.loads(read_npz_array(archive, HEADER).item())
    if header["version"] != VERSION:
        raise InvalidRequest(
            f"it has format version {header['version']!r}, and this release reads {VERSION}: upgrade replaybank"
        )
    schema = None if header["schema"] is None else Schema.parse(header["schema"])
    settings = dict(header["settings"])

    def parts() -> Iterator[Part]:
        for number, rows in enumerate(header["parts"]):
            if schema is None:
                raise InvalidRequest("it has rows but no schema")
            values = {name: _read_field(archive, number, name, field, rows) for name, field in schema.fields.items()}
            streams = _read(archive, f"{number}/streams", rows, Field((), "int64"))
            prioritized = settings["kind"] == "prioritized"
            priorities = _read(archive, f"{number}/priorities", rows, Field((), "float64")) if prioritized else None
            yield Part(values, streams, priorities)

    max_priority = None if header["max_priority"] is None else float(header["max_priority"])
    settings["capacity"] = int(settings["capacity"])
    return Source(parts, schema, sum(header["parts"]), settings, max_priority, int(header["shards"]))


def _key(number: int, kind: str, name: str) -> str:
    return f"{number}/{kind}/{quote(name, safe='')}"


def _shrinks(values: Array) -> bool:
    """Floats and camera noise hardly do, and trying would take most of the export's time. A few samples tell."""
    if values.dtype.kind == "f":
        return False
    data = values.reshape(-1).view(np.uint8)
    starts = range(0, len(data), max(len(data) // _SAMPLES, _SAMPLE_BYTES))
    sample = b"".join(data[start : start + _SAMPLE_BYTES].tobytes() for start in starts)
    return len(zlib.compress(sample, 1)) < _WORTH_IT * len(sample)


def _write(archive: zipfile.ZipFile, key: str, array: Array, *, compress: bool) -> None:
    archive.compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)


def _read(archive: zipfile.ZipFile, key: str, rows: int, field: Field) -> Array:
    array, shape = read_npz_array(archive, key), (rows, *field.shape)
    if (array.dtype, array.shape) != (field.dtype, shape):
        raise InvalidRequest(f"'{key}' is {array.dtype} {array.shape}, but the header says {field.dtype} {shape}")
    return array


def _join(values: list[Any], field: Field, name: str) -> tuple[Array, Array]:
    """Values of variable length end to end, and the length of each."""
    pieces = [field.to_bytes(value, name) for value in values]
    lengths = np.array([len(piece) // field.nbytes for piece in pieces], np.int64)
    return np.frombuffer(b"".join(pieces), field.dtype).reshape(-1, *field.shape), lengths


def _read_field(archive: zipfile.ZipFile, number: int, name: str, field: Field, rows: int) -> Any:
    if not field.varies:
        return _read(archive, _key(number, "rows", name), rows, field)
    lengths = _read(archive, _key(number, "lengths", name), rows, Field((), "int64"))
    if (lengths < 0).any():
        raise InvalidRequest(f"field '{name}' has a negative length")
    data = memoryview(_read(archive, _key(number, "rows", name), int(lengths.sum()), field).tobytes())
    bounds = [0, *(lengths.cumsum() * field.nbytes).tolist()]
    return [field.from_bytes(data[start:stop]) for start, stop in itertools.pairwise(bounds)]
