"""This process's own clears and replacements, which batches that were asked for before must not outlive."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager


class Changes:
    count = 0


_by_name: "weakref.WeakValueDictionary[str, Changes]" = weakref.WeakValueDictionary()


def changes_of(name: str) -> Changes:
    """Counted for as long as the caller holds on to it."""
    return _by_name.setdefault(name, Changes())


@contextmanager
def changing(*names: str) -> Iterator[None]:
    """Counts a call that failed too, because it may have arrived."""
    try:
        yield
    finally:
        for name in names:
            changes_of(name).count += 1
