"""This process's own clears, replacements and snapshots, which its writers and learners must not straddle."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol


class User(Protocol):
    def settle(self, url: str) -> None:
        """If it works with that server: sends what it holds back, and gives up what it has asked for ahead."""


class Changes:
    def __init__(self) -> None:
        self.count = 0
        self._users: weakref.WeakValueDictionary[int, User] = weakref.WeakValueDictionary()

    def add_user(self, user: User) -> None:
        self._users[id(user)] = user

    def users(self) -> list[User]:
        """Other threads may add some meanwhile."""
        return [user for reference in self._users.valuerefs() if (user := reference())]


_by_name: "weakref.WeakValueDictionary[str, Changes]" = weakref.WeakValueDictionary()


def changes_of(name: str) -> Changes:
    """Counted for as long as the caller holds on to it."""
    return _by_name.setdefault(name, Changes())


def settle(name: str, urls: Sequence[str]) -> None:
    for user in changes_of(name).users():
        for url in urls:
            user.settle(url)


@contextmanager
def changing(*names: str) -> Iterator[None]:
    """Counts a call that failed too, because it may have arrived."""
    try:
        yield
    finally:
        for name in names:
            changes_of(name).count += 1
