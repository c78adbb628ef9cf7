"""From a buffer, which may be in use, to a file."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ..calls import names
from ..calls.rows import BufferCalls
from ..calls.steps import ask_each, ask_one
from ..net.driver import Driver
from ..net.retry import Call, Reply
from ..protocol.errors import Conflict, NotFound
from ..protocol.rows.replies import Rows, read_rows
from ..protocol.schema.schema import Schema
from ..sharding.totals import merge_infos
from .archive import write_archive
from .progress import with_progress
from .source import GAP_SHIFT, SHARD_SHIFT, Part, Source, rows_per_part

logger = logging.getLogger("replaybank")

_SETTINGS = ("capacity", *(key for key in names.Settings.__annotations__ if key not in ("if_exists", "schema")))


class Exported(NamedTuple):
    """How many rows the file has, and how many more left the buffer before they could be read."""

    rows: int
    missed: int


def export(driver: Driver, calls: BufferCalls, path: str | os.PathLike[str], overwrite: bool) -> Exported:
    with _new_file(Path(path), overwrite) as file:
        # Unlike `info`, this fails if a shard is down.
        infos = driver.run(ask_each(calls.shards, Call("GET", calls.path, {"brief": True}, wait=0.0)))
        info = merge_infos(infos, calls.shards)
        schema = None if info["schema"] is None else Schema.parse(info["schema"])

        def parts() -> Iterator[Part]:
            for shard in sorted(infos):
                yield from _ShardReader(driver, calls, shard, infos[shard], schema).parts()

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

    def __init__(self, driver: Driver, calls: BufferCalls, shard: int, info: Reply, schema: Schema | None) -> None:
        self._driver = driver
        self._calls = calls
        self._shard = shard
        self._schema = schema
        self._size: int = info["size"]
        self._prioritized = info["kind"] == "prioritized"
        # The ids of a request must fit its body.
        self._step = max(min(rows_per_part(info["bytes"]["raw"] // max(self._size, 1)), info["max_body"] // 16), 1)

    def parts(self) -> Iterator[Part]:
        rows = self._read("at", slice=[0, min(self._step, self._size), None])
        if not len(rows.notes["ids"]):
            return
        cursor, gaps = int(rows.notes["ids"][0]), 0
        end = cursor + self._size
        if self._calls.kind == "queue":  # Its size includes rows that a reader gave back, which cannot be read.
            newest = self._read("at", slice=[-1, None, None]).notes["ids"]
            end = min(end, int(newest.max(initial=rows.notes["ids"][-1])) + 1)
        while len(ids := rows.notes["ids"]) and cursor <= ids[0] < end:
            gaps += int(ids[0] > cursor)
            yield self._part(rows, min(len(ids), end - int(ids[0])), gaps)
            cursor = int(ids[-1]) + 1
            if cursor >= end:
                return
            try:
                rows = self._read("get", ids=np.arange(cursor, min(cursor + self._step, end)))
            except NotFound:
                rows = self._read("at", slice=[0, self._step, None])

    def _read(self, route: str, **message: Any) -> Rows:
        call = Call("POST", f"{self._calls.path}/{route}", message | {"details": True})
        return read_rows(self._driver.run(ask_one(self._shard, call)))

    def _part(self, rows: Rows, count: int, gaps: int) -> Part:
        if rows.layout is None or self._schema is None or rows.layout.schema.fields != self._schema.fields:
            raise Conflict(f"buffer '{self._calls.name}' was replaced during the export, or its shards' schemas differ")
        runs = rows.notes["streams"][:count]
        # Rows on either side of a gap are not consecutive steps, and each shard numbers its runs alone.
        streams = np.where(runs, runs | self._shard << SHARD_SHIFT | gaps << GAP_SHIFT, 0)
        values = {name: value[:count] for name, value in rows.values.items()}
        return Part(values, streams, rows.notes["priorities"][:count] if self._prioritized else None)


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
