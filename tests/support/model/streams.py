"""Which step follows which, and which episodes are whole."""

from dataclasses import dataclass


@dataclass(eq=False)
class Step:
    n: int
    position: int
    terminated: bool
    truncated: bool
    following: "Step | None" = None
    is_before_cut: bool = False

    @property
    def ends(self):
        return self.terminated or self.truncated

    def path(self, length, across=False):
        if length == 1 or self.following is None or (self.ends and not across):
            return [self]
        return [self, *self.following.path(length - 1, across)]


class Stream:
    """It outlives its stored rows, so an episode is counted whole across evictions and `clear`."""

    def __init__(self, *, lacks_steps=False):
        self.newest = None
        self.episode = []
        self.lacks_steps = lacks_steps

    @property
    def is_in_episode(self):
        return bool(self.episode) or self.lacks_steps

    def add(self, step):
        """Returns the steps of the whole episode that it ends, if it does."""
        if self.newest:
            self.newest.following = step
        self.newest, step.position = step, len(self.episode)
        self.episode.append(step)
        if not step.ends:
            return None
        whole = None if self.lacks_steps else self.episode
        self.episode, self.lacks_steps = [], False
        return whole

    def cut(self):
        if self.newest:
            self.newest.is_before_cut = True
        self.newest, self.episode, self.lacks_steps = None, [], self.is_in_episode

    def reset(self):
        if self.episode:
            self.cut()
        self.lacks_steps = False
