"""Objects that must let go of their parent's sockets, locks and rows in a forked child."""

import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def _start_afresh(self) -> None: ...


_watched: weakref.WeakSet[ForkAware] = weakref.WeakSet()


def restart_in_children(holder: ForkAware) -> None:
    _watched.add(holder)


def _after_fork() -> None:
    for holder in list(_watched):
        holder._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
