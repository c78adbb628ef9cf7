"""Telling a dataset's format from its content, and saying which file a fault is in."""

import dataclasses
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..protocol.errors import InvalidRequest, NotFound
from .archive import HEADER, read_archive
from .flat import read_flat
from .minari_folder import minari_folder, read_minari
from .source import Part, Source, import_extra
from .stored_arrays import hdf5_arrays, npz_array, npz_names

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@contextmanager
def open_source(path: Path, extras: bool) -> Iterator[Source]:
    folder = minari_folder(path)
    if folder is None and not path.exists():
        raise NotFound(f"there is no file, folder or local Minari dataset '{path}'")
    with ExitStack() as files:
        with _blaming(path):
            source = read_minari(folder, extras) if folder else _open_file(path, extras, files)

        def parts() -> Iterator[Part]:
            with _blaming(path):
                yield from source.parts()

        yield dataclasses.replace(source, parts=parts)


def _open_file(path: Path, extras: bool, files: ExitStack) -> Source:
    if path.is_dir():
        raise InvalidRequest("it is a folder without the data/metadata.json of a Minari dataset")
    file = files.enter_context(path.open("rb"))
    start = file.read(len(_HDF5_SIGNATURE))
    if start.startswith(b"PK"):
        if not zipfile.is_zipfile(file):
            raise InvalidRequest("it is cut short or damaged: the list of arrays that ends an .npz file is missing")
        archive = files.enter_context(zipfile.ZipFile(file))
        names = npz_names(archive)
        if HEADER in names:
            return read_archive(archive)
        return read_flat({name: npz_array(archive, name) for name in names}, extras)
    if start == _HDF5_SIGNATURE or path.suffix in (".h5", ".hdf5"):  # The signature may follow a user block.
        h5py = import_extra("h5py", "an HDF5 file")
        return read_flat(hdf5_arrays(h5py, files.enter_context(h5py.File(path, "r"))), extras)
    raise InvalidRequest("it is neither an .npz nor an HDF5 file")


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"cannot import '{path}': {error}") from None
    except Exception as error:  # zipfile, zlib, NumPy, h5py and Minari each report damage in several ways.
        cause = f"{type(error).__name__}: {error}"
        raise InvalidRequest(f"cannot import '{path}': it is damaged or unreadable ({cause})") from error
