"""Buffers as text for a terminal."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..protocol.limits import format_size

_OPTIONAL = (
    "min_size",
    "max_bytes",
    "samples_per_insert",
    "slack",
    "balance",
    "unacknowledged",
    "seed",
    "roles",
    "sequences",
)


def printable(text: str) -> str:
    """Field names come from users, and must not reach a terminal as escape codes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def table(rows: Sequence[Sequence[Any]], *, text_columns: int) -> str:
    """The first `text_columns` are aligned left and the rest, the numbers, right."""
    cells = [[printable(_text(value)) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = "<" * text_columns + ">" * len(widths)
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=False)).rstrip()
        for row in cells
    )


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if type(value) is int:
        return f"{value:,}"
    return "-" if value is None else str(value)


def buffer_table(buffers: list[dict[str, Any]]) -> str:
    if not buffers:
        return "No buffers."
    rows = [
        (
            *(info[key] for key in ("name", "kind", "size", "capacity")),
            format_size(info["bytes"]["stored"]),
            *(round(info["rates"][key]) for key in ("appended", "sampled")),
        )
        for info in buffers
    ]
    return table([("NAME", "KIND", "ROWS", "CAPACITY", "STORED", "APPENDED/S", "SAMPLED/S"), *rows], text_columns=2)


def snapshot_table(snapshots: dict[str, dict[str, Any]]) -> str:
    if not snapshots:
        return "No snapshots."
    rows = [
        (label, info["fault"], None, None)
        if "fault" in info
        else (label, time.strftime("%F %T", time.localtime(info["time"])), info["size"], format_size(info["bytes"]))
        for label, info in snapshots.items()
    ]
    return table([("LABEL", "TAKEN", "ROWS", "DISK"), *rows], text_columns=2)


def buffer_page(info: dict[str, Any]) -> str:
    sizes = [format_size(info["bytes"][key]) for key in ("stored", "in_files", "raw")]
    facts = [
        ("name", info["name"]),
        ("kind", info["kind"]),
        ("rows", f"{info['size']:,} of {info['capacity']:,}"),
        ("size", "{} stored ({} in files), {} raw".format(*sizes)),
        ("disk", format_size(info["bytes"]["disk"]) + " (not durable)" * (not info["durable"])),
        *((key, info[key]) for key in ("alpha", "eps") if info["kind"] == "prioritized"),
        *((key, info[key]) for key in _OPTIONAL if info[key] not in (None, {})),
        ("episodes", info["episodes"]["count"]),
        *((key, f"{count:,} ({_text(info['rates'][key])}/s)") for key, count in info["counters"].items()),
        *(
            ("waiting", f"{wait['callers']} to {wait['call']}, for up to {wait['seconds']:.0f} s: {wait['reason']}")
            for wait in info["waiting"]
        ),
    ]
    sections = [table(facts, text_columns=2)]
    if info["schema"]:
        fields = [(name, field["dtype"], tuple(field["shape"])) for name, field in info["schema"].items()]
        sections.append(table([("FIELD", "DTYPE", "SHAPE"), *fields], text_columns=3))
    if info["episodes"]["recent"]:
        sections.append(_episode_table(info["episodes"]))
    return "\n\n".join(sections)


def _episode_table(episodes: dict[str, Any]) -> str:
    rows: list[Sequence[Any]] = [(f"LAST {episodes['recent']} EPISODES", "MEAN", "STD", "MIN", "MAX")]
    for name, summary in [("return", episodes["return"]), ("length", episodes["length"]), *episodes["fields"].items()]:
        if summary:
            values = np.array(list(summary.values()))
            for index in np.ndindex(values.shape[1:]):
                rows.append((f"{name}{list(index) if index else ''}", *values[:, *index].tolist()))
    return table(rows, text_columns=1)
