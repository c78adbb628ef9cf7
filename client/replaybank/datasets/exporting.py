"""From a buffer, which may be in use, to a file."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ..calls.catalog import Settings
from ..calls.rows import BufferCalls
from ..net.driver import Driver
from ..protocol.arrays import Array
from ..protocol.errors import Conflict, NotFound
from ..protocol.rows.replies import Decoded
from ..protocol.schema.schema import Schema
from ..sharding.totals import merge_infos
from .archive import write_archive
from .progress import with_progress
from .source import GAP_SHIFT, SHARD_SHIFT, Part, Source, rows_per_part

logger = logging.getLogger("replaybank")

_SETTINGS = ("capacity", *(key for key in Settings.__annotations__ if key not in ("if_exists", "schema")))


class Exported(NamedTuple):
    """How many rows the file has, and how many more left the buffer before they could be read."""

    rows: int
    missed: int


def export(driver: Driver, calls: BufferCalls, path: str | os.PathLike[str], overwrite: bool) -> Exported:
    with _new_file(Path(path), overwrite) as file:
        # Unlike `info`, this fails if a shard is down.
        shards = [(shard, shard.run(shard.catalog.find(calls.name, 0))) for shard in driver.shards]
        infos = {number: its_calls.summary for number, (_, its_calls) in enumerate(shards)}
        info = merge_infos(infos, calls.shards) if calls.shards > 1 else infos[0]
        schema = None if info["schema"] is None else Schema.parse(info["schema"])

        def parts() -> Iterator[Part]:
            for number, shard in enumerate(shards):
                yield from _ShardReader(*shard, number, schema).parts()

        settings = {key: info[key] for key in _SETTINGS}
        # One shard, exported alone, has the min_size of them all.
        settings["min_size"] = info["min_size"] and min(info["min_size"], info["capacity"])
        source = Source(parts, schema, info["size"], settings, info["max_priority"], calls.shards)
        rows = write_archive(file, source, with_progress(parts(), "exporting", source.rows))
    if missed := source.rows - rows:
        logger.warning("'%s' lacks %d rows that were evicted or handed out before they could be read", path, missed)
    if info["sequences"] and info["sequences"]["stride"] > 1 and info["counters"]["evicted"]:
        logger.warning("in '%s', windows of an episode whose start was evicted count from its oldest row", path)
    return Exported(rows, missed)


class _ShardReader:
    """Reads oldest first, ahead of eviction, and no more rows than `info` counted."""

    def __init__(self, driver: Driver, calls: BufferCalls, shard: int, schema: Schema | None) -> None:
        info = calls.summary
        self._driver = driver
        self._calls = calls
        self._shard = shard
        self._schema = schema
        self._size: int = info["size"]
        # The ids of a request must fit its body.
        self._step = max(min(rows_per_part(info["bytes"]["raw"] // max(self._size, 1)), info["max_body"] // 16), 1)

    def parts(self) -> Iterator[Part]:
        newest = self._at(-1, None).per_row["ids"]
        cursor, end, left, gaps = 0, int(newest.max(initial=-1)) + 1, self._size, 0
        while left and cursor < end:
            rows = self._rows_from(cursor, end)
            ids = rows.per_row["ids"]
            start = int(np.searchsorted(ids, cursor))
            stop = min(int(np.searchsorted(ids, end)), start + left)
            if start >= stop:
                return
            # Rows on either side of a gap are not consecutive steps.
            gaps_so_far = gaps + np.cumsum(np.diff(ids[start:stop], prepend=cursor - 1 if cursor else ids[start]) > 1)
            yield self._part(rows, slice(start, stop), gaps_so_far)
            cursor, left, gaps = int(ids[stop - 1]) + 1, left - (stop - start), int(gaps_so_far[-1])

    def _rows_from(self, cursor: int, end: int) -> Decoded:
        """Rows that include the first with that id or a later one. Some may have been evicted, or be with a learner."""
        if cursor:
            with suppress(NotFound):
                return self._driver.run(self._calls.get(np.arange(cursor, min(cursor + self._step, end)), details=True))
        position = 0
        while len(ids := (rows := self._at(position, position + self._step)).per_row["ids"]) and ids[-1] < cursor:
            position += self._step
        return rows

    def _at(self, start: int, stop: int | None) -> Decoded:
        return self._driver.run(self._calls.at(slice(start, stop), details=True))

    def _part(self, rows: Decoded, chosen: slice, gaps: Array) -> Part:
        if rows.layout is None or self._schema is None or rows.layout.schema.fields != self._schema.fields:
            raise Conflict(f"buffer '{self._calls.name}' was replaced during the export, or its shards' schemas differ")
        chains = rows.per_row["streams"][chosen]  # Each shard numbers them alone.
        streams = np.where(chains, chains | self._shard << SHARD_SHIFT | gaps << GAP_SHIFT, 0)
        values = {name: value[chosen] for name, value in rows.values.items()}
        return Part(values, streams, rows.per_row["priorities"][chosen] if self._calls.has_priorities else None)


@contextmanager
def _new_file(path: Path, overwrite: bool) -> Iterator[IO[bytes]]:
    """`path` appears whole or not at all."""

    def check_free() -> None:
        if path.is_dir():
            raise Conflict(f"'{path}' is a folder: name a file")
        if not overwrite and os.path.lexists(path):
            raise Conflict(f"'{path}' exists: choose another name, or pass overwrite=True (--overwrite)")

    check_free()
    if not path.parent.is_dir():
        raise NotFound(f"there is no folder '{path.parent}'")
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            with suppress(OSError):  # A link cannot replace a file that appeared since, but not every disk has links.
                os.link(partial, path)
                return
        check_free()
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
