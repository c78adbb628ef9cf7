"""What every kind of buffer has: rows, streams, episodes and counters."""

from collections import defaultdict

from .streams import Stream

COUNTERS = ("appended", "sampled", "unused", "evicted", "updated", "overwritten", "stale", "passed_over", "cuts")


class Buffer:
    """`settings` are the keywords of `create`."""

    def __init__(self, settings, first_id):
        self.settings = settings
        self.next_id = first_id
        self.rows = []  # Oldest first.
        self.streams = defaultdict(Stream)
        self.episodes = []
        self.counters = dict.fromkeys(COUNTERS, 0)
        self.inexact = set()  # The counters of which the model knows only that they do not fall.
        self.is_starved = False  # Whether a sample has lacked rows since the last append.

    @property
    def capacity(self):
        return self.settings["capacity"]

    @property
    def reward(self):
        return self.settings["roles"].get("reward", "reward")

    def add(self, row, stream):
        row.id, row.has_stream = self.next_id, stream is not None
        row.take_flags(self.settings["roles"])
        self.next_id += 1
        self.rows.append(row)
        self.counters["appended"] += 1
        self.is_starved = False
        if row.has_stream:
            self.link(row, self.streams[stream])

    def link(self, row, stream):
        if episode := stream.add(row):
            self.episodes.append(episode)

    def cut(self, stream):
        self.streams[stream].cut()

    def reset(self, stream):
        self.streams[stream].reset()

    def clear(self):
        self.rows, self.episodes = [], []

    def go_back(self):
        """As it is restored. No later row follows the saved ones."""
        self.is_starved = False
        self.take_over_streams(self)

    def take_over_streams(self, replaced):
        """The episodes that were under way have lost their first steps."""
        for name, stream in replaced.streams.items():
            self.streams[name] = Stream(lacks_steps=stream.is_in_episode)
