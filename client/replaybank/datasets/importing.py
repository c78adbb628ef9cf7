"""From a dataset to a new buffer, all or nothing."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..calls.rows import BufferCalls
from ..net.driver import GOODBYE_SECONDS, Driver
from ..protocol.errors import Conflict, InvalidRequest, NotFound, OutOfSpace, ReplayError
from ..protocol.limits import checked_name
from .formats import open_source
from .loading import Loader
from .placement import Placement
from .progress import with_progress
from .source import Source

logger = logging.getLogger("replaybank")


def import_dataset(
    driver: Driver,
    name: str,
    path: str | os.PathLike[str],
    capacity: int | None,
    extras: bool,
    given: Mapping[str, Any],
) -> BufferCalls:
    shards, if_exists = len(driver.transports), given.get("if_exists", "error")
    if if_exists not in ("error", "replace"):
        raise InvalidRequest(f"an import makes a new buffer, so if_exists is 'error' or 'replace', not {if_exists!r}")
    old = driver.run(driver.catalog.list_buffers()).get(checked_name(name))
    if old and if_exists == "error":
        raise Conflict(f"buffer '{name}' exists: choose another name, or pass if_exists='replace'")
    with open_source(Path(path), extras) as source:
        placement = Placement(with_progress(source.parts(), "checking", source.rows), shards, source.shards)
        settings = _settings(source, given) | {"capacity": _capacity(capacity, source, placement, shards)}
        with _draft(driver, name, replaces=old is not None) as draft:
            _fill(driver, draft, source, placement, settings)
            _put_in_place(driver, draft, name, replace=if_exists == "replace")
    if left_out := source.rows - placement.rows:
        logger.warning(
            "left out %d of the %d rows of '%s': each is the last of an episode that did not terminate, and the file "
            "has no next observation for it",
            *(left_out, source.rows, path),
        )
    if source.unused:
        logger.warning("left out what is not per row in '%s': %s", path, ", ".join(source.unused))
    return driver.run(driver.catalog.find(name, 0))


def _settings(source: Source, given: Mapping[str, Any]) -> dict[str, Any]:
    """The file's, under the caller's. Those that the caller's make pointless are not carried over."""
    stored = dict(source.settings)
    if source.schema:
        stored["schema"] = source.schema.structure.fill(source.schema.fields)
    if given.get("kind", "prioritized") != "prioritized":
        stored.pop("alpha", None)
        stored.pop("eps", None)
    if "samples_per_insert" in given:
        stored.pop("slack", None)
    return stored | {key: value for key, value in given.items() if key != "schema" or value is not None}


def _capacity(asked: int | None, source: Source, placement: Placement, shards: int) -> int:
    least = max(placement.least_capacity, shards)
    if asked is None:
        return max(source.settings.get("capacity", 1), least)
    if asked < least:
        why = ", because a stream stays on one shard" if least > max(placement.rows, 1) else ""
        raise InvalidRequest(f"{placement.rows:,} rows need a capacity of at least {least:,}, not {asked:,}{why}")
    return asked


def _fill(driver: Driver, name: str, source: Source, placement: Placement, settings: dict[str, Any]) -> None:
    def create(**changes: Any) -> BufferCalls:
        return driver.run(driver.catalog.create(name, **settings | changes))

    calls = create(if_exists="error")
    # A ratio would hold the import until learners caught up. Setting it anew also starts its balance at 0.
    limited = settings.get("samples_per_insert") is not None
    if limited:
        create(if_exists="resume", samples_per_insert=None, slack=None)
    if placement.rows:
        parts = with_progress(source.parts(), "importing", placement.rows)
        Loader(driver, calls, source).load(placement.assign(parts))
    if limited:
        create(if_exists="resume")


def _put_in_place(driver: Driver, draft: str, name: str, *, replace: bool) -> None:
    rename = partial(driver.catalog.rename, draft, name, replace=replace, nonce=secrets.token_hex(8))
    try:
        driver.run(rename())
    except BaseException:
        with suppress(ReplayError):  # Some shards may have done it already, and the others must follow.
            driver.run(rename(), GOODBYE_SECONDS)
        raise


@contextmanager
def _draft(driver: Driver, name: str, *, replaces: bool) -> Iterator[str]:
    """A passing name for the buffer while it fills. After a failure nothing is left under it."""
    draft = f"{name[:100]}.import-{secrets.token_hex(4)}"
    try:
        yield draft
    except BaseException as error:
        _delete_everywhere(driver, draft)
        if not isinstance(error, ReplayError):
            raise
        story = str(error).replace(draft, name)
        if replaces and isinstance(error, OutOfSpace):
            story = (
                f"buffer '{name}' is kept, because its replacement does not fit beside it; if its rows can go, delete "
                f"it first ({story})"
            )
        raise type(error)(story, error.status) from None


def _delete_everywhere(driver: Driver, name: str) -> None:
    for shard in driver.shards:  # One by one, so that a shard that is down does not keep the others' rows.
        try:
            with suppress(NotFound):
                shard.run(shard.catalog.delete(name), GOODBYE_SECONDS)
        except ReplayError as error:
            logger.warning("could not delete the half-imported buffer '%s' at %s: %s", name, shard.url, error)
