"""Objects that must let go of their parent's sockets, locks and rows in a forked child."""

import itertools
import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def _start_afresh(self) -> None: ...


# In the order in which they were made: a writer takes a number from a pool, which must have been emptied before.
_watched: weakref.WeakValueDictionary[int, ForkAware] = weakref.WeakValueDictionary()
_serials = itertools.count()


def restart_in_children(holder: ForkAware) -> None:
    _watched[next(_serials)] = holder


def _after_fork() -> None:
    for holder in list(_watched.values()):
        holder._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
