"""Datasets that Minari wrote, read by Minari from the local disk."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..protocol.errors import InvalidRequest
from ..protocol.schema.roles import first_schema
from ..protocol.schema.tree import flatten
from .source import Part, Source, import_extra, missing_extra

_PURPOSE = "a Minari dataset"


def minari_folder(path: Path) -> Path | None:
    """Where the metadata lies, if `path` is a dataset's folder, its HDF5 file or the id of a local dataset."""
    if path.name == "main_data.hdf5" and path.exists():
        path = path.parent
    elif not path.exists():
        path = Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets") / path
    return next((folder for folder in (path / "data", path) if (folder / "metadata.json").is_file()), None)


def read_minari(folder: Path, extras: bool) -> Source:
    metadata = json.loads((folder / "metadata.json").read_bytes())
    if not {"observation_space", "action_space"} <= metadata.keys():
        # Minari would find them by making the environment, which runs whatever code the file names.
        raise InvalidRequest("its metadata.json does not state the observation and action spaces")
    try:
        storage = import_extra("minari.dataset.minari_storage", _PURPOSE).MinariStorage.read(folder)
    except ImportError as error:
        raise missing_extra(error, _PURPOSE) from None
    if not storage.total_episodes:
        raise InvalidRequest("it has no episodes")
    (first,) = storage.get_episodes([0])
    schema = first_schema(_steps(first, extras), None, batched=True)

    def parts() -> Iterator[Part]:
        rows = 0
        for number, episode in enumerate(storage.get_episodes(range(storage.total_episodes))):
            values = {name: value for name, (_, value) in flatten(_steps(episode, extras)).items()}
            if odd := sorted(values.keys() ^ schema.fields.keys()):
                raise InvalidRequest(f"only one of episodes 0 and {number} has '{odd[0]}': leave out the extras")
            rows += len(values["reward"])
            yield Part(values, np.full(len(values["reward"]), number + 1))
        if rows != storage.total_steps:
            raise InvalidRequest(f"its episodes have {rows} steps, but its metadata.json says {storage.total_steps}")

    return Source(parts, schema, int(storage.total_steps))


def _steps(episode: dict[str, Any], extras: bool) -> dict[str, Any]:
    count = len(episode["rewards"])

    def cut(node: Any, key: str, length: int, start: int = 0) -> Any:
        if isinstance(node, dict):
            return {name: cut(child, f"{key}/{name}", length, start) for name, child in node.items()}
        if isinstance(node, tuple):
            return tuple(cut(child, f"{key}/{index}", length, start) for index, child in enumerate(node))
        if _length(node) != length:
            advice = ": leave out the extras" if key.startswith("infos") else ""
            raise InvalidRequest(
                f"'{key}' of episode {episode['id']} has {_length(node)} rows, not the {length} of its steps{advice}"
            )
        return node[start : start + count]

    steps = {
        "obs": cut(episode["observations"], "observations", count + 1),
        "action": cut(episode["actions"], "actions", count),
        "reward": episode["rewards"],
        "next_obs": cut(episode["observations"], "observations", count + 1, 1),
        "terminated": cut(episode["terminations"], "terminations", count),
        "truncated": cut(episode["truncations"], "truncations", count),
    }
    if extras and (infos := episode.get("infos")):
        # Minari's collector stores the reset's info too. A dataset made from buffers may have one for each step.
        with_reset = any(_length(value) == count + 1 for _, value in flatten(infos).values())
        steps["infos"] = cut(infos, "infos", count + with_reset)
        if with_reset:
            steps["next_infos"] = cut(infos, "infos", count + 1, 1)
    return steps


def _length(values: Any) -> int:
    return len(values) if isinstance(values, list) or np.ndim(values) else 0
