"""Queues, and the batches that are with their readers."""

from .buffer import Buffer


class Queue(Buffer):
    is_prioritized = False
    sequences = None

    def __init__(self, settings, first_id):
        super().__init__(settings, first_id)
        self.batches = {}  # By reader, the rows that it has not acknowledged.
        self.starved_bounds = []  # The `min_version` of each read that has lacked rows since the last append.

    @property
    def unacknowledged(self):
        return sum(map(len, self.batches.values()))

    def takes_append(self, count):
        """None if it is invalid, or depends on more than the documents say."""
        if count > self.capacity:
            return None
        if len(self.rows) < self.capacity:
            return True
        if not self.is_starved:
            return False
        return True if self.starved_bounds and not any(row.was_given_back for row in self.rows) else None

    def append(self, entries):
        if len(self.rows) >= self.capacity:  # It gets in by dropping what was too old for the reader.
            fresh = self._fresh(min(self.starved_bounds))
            self.counters["passed_over"] += len(self.rows) - len(fresh)
            self.rows = []
            self._put_back(fresh)
        self.starved_bounds = []
        for row, stream, _ in entries:
            self.add(row, stream)

    def take(self, reader, size, bound):
        """Acknowledges the reader's last batch. None if it would have to wait."""
        self.acknowledge(reader)
        batch = self._fresh(bound)[:size]
        if len(batch) < (self.settings["min_size"] or size):
            self.is_starved = True
            if bound is not None:
                self.starved_bounds.append(bound)
            return None
        reached = self.rows.index(batch[-1]) + 1 if len(batch) == size else len(self.rows)
        self.rows = self.rows[reached:]
        self.counters["passed_over"] += reached - len(batch)
        self.counters["sampled"] += len(batch)
        self.batches[reader] = batch
        return batch

    def acknowledge(self, reader):
        self.batches.pop(reader, None)

    def give_back(self, reader):
        self._put_back(self.batches.pop(reader, []))

    def lose_readers(self):
        for reader in list(self.batches):
            self.give_back(reader)
        self.is_starved, self.starved_bounds = False, []

    def go_back(self):
        super().go_back()
        self.lose_readers()

    def clear(self):
        super().clear()
        self.batches = {}

    def resume(self, settings):
        self.settings, self.starved_bounds = settings, []

    def _fresh(self, bound):
        return [row for row in self.rows if bound is None or row.version >= bound]

    def _put_back(self, rows):
        for row in rows:
            row.was_given_back = True
        self.rows = sorted(rows + self.rows, key=lambda row: row.id)
