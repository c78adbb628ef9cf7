"""A progress bar, on a terminal only."""

import sys
from collections.abc import Iterable, Iterator

from .source import Part


def with_progress(parts: Iterable[Part], label: str, rows: int) -> Iterator[Part]:
    if sys.stderr is None or not sys.stderr.isatty():
        yield from parts
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=rows, unit=" rows", unit_scale=True, leave=False) as bar:
        for part in parts:
            yield part
            bar.update(len(part.streams))
