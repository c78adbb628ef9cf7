"""Circular and prioritized buffers, of rows or of windows."""

from collections import defaultdict

from .buffer import Buffer
from .ratio import Ratio
from .streams import Stream


class Ring(Buffer):
    """Without sequences a window is one row."""

    def __init__(self, settings, first_id):
        super().__init__(settings, first_id)
        self.sequences = settings.get("sequences")
        self.length, self.stride = (self.sequences.length, self.sequences.stride) if self.sequences else (1, 1)
        self.pads = bool(self.sequences) and self.sequences.episodes == "pad"
        self.is_prioritized = settings["kind"] == "prioritized"
        self.ratio = Ratio(settings)
        self.max_priorities = [1]  # The default priority is the last. A kill may bring back another.
        self.has_evicted = False
        self.counts_passed_over = True  # Exactly, that is.

    @property
    def max_priority(self):
        return self.max_priorities[-1]

    @property
    def is_full(self):
        return self.has_evicted or len(self.rows) == self.capacity

    def window(self, row):
        return row.path(self.length, across=bool(self.sequences) and self.sequences.episodes == "across")

    def starts(self):
        return [row for row in self.rows if row.position % self.stride == 0]

    def is_whole(self, row):
        window = self.window(row)
        is_padded = row.was_padded or window[-1].ends or window[-1].is_before_cut
        return len(window) == self.length or (self.pads and is_padded)

    def drawable(self, bound=None):
        whole = [row for row in self.starts() if self.is_whole(row)]
        return [row for row in whole if bound is None or min(step.version for step in self.window(row)) >= bound]

    def probabilities(self, bound=None, updates=()):
        """By id, of the rows with a mass. `updates` are pairs of id and priority, to be taken as applied."""
        priorities = {row.id: row.priority for row in self.drawable(bound)}
        priorities |= {row_id: priority for row_id, priority in updates if row_id in priorities}
        masses = {row_id: self._mass(priority) for row_id, priority in priorities.items()}
        total = sum(masses.values())
        return {row_id: mass / total for row_id, mass in masses.items() if mass}

    def n_step(self, row, n_step, gamma, bound):
        """The values and the discount."""
        steps = row.path(n_step)
        while bound is not None and any(step.version < bound for step in steps):
            steps.pop()
        late = ("next_n", "terminated", self.settings["roles"].get("truncated", "truncated"))
        values = row.values | {name: steps[-1].values[name] for name in late}
        values[self.reward] = sum(gamma**k * step.values[self.reward] for k, step in enumerate(steps))
        return values, gamma ** len(steps) * (not steps[-1].terminated)

    def lacks_rows(self, bound=None):
        needed = self.settings["min_size"]
        if self.is_full:
            needed = min(needed, max(len(self.drawable()), 1))
        return len(self.drawable(bound)) < needed or not self.probabilities(bound)

    def can_sample(self, bound=None):
        return not self.lacks_rows(bound) and not self.ratio.holds_learners()

    def takes_append(self, count):
        """None where that depends on who has asked for what."""
        if not self.ratio.holds_writers:
            return True
        return None if self.is_starved or self.lacks_rows() else False

    def append(self, entries):
        """One request, with a row, its stream and its priority in each entry."""
        for row, stream, priority in entries:
            self.add(row, stream)
            self._note_priority(priority)
            for start in self.drawable():
                window = self.window(start)
                if window[-1] is not row or not (len(window) == self.length or row.ends):
                    continue
                if priority is not None:
                    start.set_priority(priority)
                elif start.priority is None:
                    start.set_priority(self.max_priority)
        evicted = self.keep_newest(self.capacity)
        surplus = len(self.drawable()) - self.settings["min_size"]
        if self.ratio.is_warm:
            self.ratio.charge(len(entries))
        elif surplus >= 0 or self.is_full:  # The steps that it took to get here are free.
            self.ratio.charge(min(max(surplus, 0) * self.stride + evicted, len(entries)))

    def keep_newest(self, count):
        evicted = max(len(self.rows) - count, 0)
        if evicted:
            self.rows = self.rows[evicted:]
            self.counters["evicted"] += evicted
            self.has_evicted = True
        return evicted

    def cut(self, stream):
        super().cut(stream)
        self._give_default_priorities()

    def reset(self, stream):
        super().reset(stream)
        self._give_default_priorities()

    def fall_silent(self):
        for row in self.starts():
            row.was_padded = True
        self._give_default_priorities()

    def note_batch(self, size, bound):
        self.counters["sampled"] += size
        self.ratio.balance -= size * self.length
        if not self.counts_passed_over:
            self.inexact.add("passed_over")
            return
        fresh = self.drawable(bound)
        for row in self.drawable():
            if row not in fresh and not row.was_passed_over:
                row.was_passed_over = True
                self.counters["passed_over"] += 1

    def note_timeout(self, bound):
        self.is_starved |= self.lacks_rows(bound)

    def update_priorities(self, pairs):
        rows = {row.id: row for row in self.rows}
        applied = [(rows[row_id], priority) for row_id, priority in pairs if row_id in rows]
        for row, priority in applied:
            row.set_priority(priority)
            self._note_priority(priority)
        return self._count("updated", len(applied), len(pairs))

    def write_back(self, pairs):
        rows = {row.id: row for row in self.rows}
        applied = [(rows[row_id], values) for row_id, values in pairs if row_id in rows]
        for row, values in applied:
            row.values |= values
        return self._count("overwritten", len(applied), len(pairs))

    def clear(self):
        super().clear()
        self.ratio, self.max_priorities, self.has_evicted = Ratio(self.settings), [1], False

    def resume(self, settings):
        if settings.get("samples_per_insert") != self.settings.get("samples_per_insert"):
            self.ratio = Ratio(settings)
        if any(settings[key] != self.settings[key] for key in ("capacity", "max_bytes", "roles")):
            self.has_evicted = False  # Whether it is full under these is yet to show.
        self.settings = settings
        self.keep_newest(self.capacity)

    def link_again(self):
        """After a change of roles. No episode that began before a stream's oldest stored row counts."""
        names = {stream.newest: name for name, stream in self.streams.items()}
        unfinished = {name: Stream(lacks_steps=True) for name, stream in self.streams.items() if stream.is_in_episode}
        self.streams, self.episodes = defaultdict(Stream, unfinished), []
        stream_of = {}
        for row in self.rows:
            row.take_flags(self.settings["roles"])
            row.was_padded = False
            if row.has_stream:
                stream = stream_of.get(row) or Stream(lacks_steps=True)
                if row.following:
                    stream_of[row.following] = stream
                if row in names:
                    self.streams[names[row]] = stream
                self.link(row, stream)
        self.fall_silent()

    def _mass(self, priority):
        return (priority + self.settings["eps"]) ** self.settings["alpha"] if self.is_prioritized else 1

    def _note_priority(self, priority):
        if priority is not None and priority > self.max_priority:
            self.max_priorities.append(priority)

    def _give_default_priorities(self):
        for row in self.drawable():
            if row.priority is None:
                row.set_priority(self.max_priority)

    def _count(self, counter, applied, asked):
        self.counters[counter] += applied
        self.counters["stale"] += asked - applied
        return applied, asked - applied
