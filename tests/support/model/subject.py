"""A real buffer beside its model, with the writers and readers that are open on it."""

import copy
import itertools
import math

from .comparisons import assert_info, assert_rows
from .queue import Queue
from .ring import Ring

NUM_ENVS = 3
# Two frames, the two that they are differences from, and the small fields.
_MOST_ROW_BYTES = 5000
_LOST_IN_A_KILL = ("sampled", "unused", "updated", "stale", "passed_over")
_serials = itertools.count(1)


class Subject:
    def __init__(self, client, plain, name, settings):
        self.client, self.plain = client, plain
        self.buffer = client.create(name, **settings)
        self.model = None
        self.writer = self.vector_writer = self.iterator = None
        self.fillers = set()  # The environments whose next row follows an episode's end.
        self.stream_names = {}
        self.first_fresh_n = 0  # The iterator may yield no row from before this one.
        self.generation = None
        self.bound = None  # The last `min_version`. Checks keep to it, so that rows also arrive under a bound.
        self.snapshots = {}  # By label, the model as it was.
        self.note_replace(settings)

    def call(self, method, route, message):
        return self.plain.call(method, self.buffer.name + route, message)

    def post(self, route, **message):
        return self.call("POST", f"/{route}", message)

    def serial(self):
        return next(_serials)

    def stream_name(self, letter):
        return letter and self.stream_names.setdefault(letter, f"{letter}{self.serial()}")

    def check(self):
        info = self.buffer.info()
        assert_info(info, self.model)
        assert_rows(self.buffer.at(slice(None)), self.model.rows)
        assert info["generation"] == self.generation
        if self.model.is_prioritized and self.model.rows:
            priorities = self._priorities()
            drawable = self.model.drawable()
            assert [priorities[row] for row in drawable] == [row.priority for row in drawable]

    def repeat_requests(self):
        for purpose, (request, reply) in self.requests.items():
            repeated = self.call(*request)
            assert repeated == reply or purpose == "replace"  # That one's reply is the buffer's info by now.

    def note_append(self, entries):
        if entries:
            self.model.append(entries)
            self.note_bytes()

    def note_bytes(self):
        """What a row costs is the server's business, so the model learns from it how many fit."""
        if max_bytes := self.model.settings.get("max_bytes"):
            info = self.buffer.info()
            assert info["bytes"]["stored"] <= max_bytes
            if self.model.keep_newest(info["size"]):
                assert info["bytes"]["stored"] > max_bytes - _MOST_ROW_BYTES, "more was evicted than needed"

    def note_clear(self):
        self.model.clear()
        self._note_new_generation()

    def note_replace(self, settings):
        replaced, kind = self.model, Queue if settings["kind"] == "queue" else Ring
        self.model = kind(settings, self.buffer.info()["first_id"])
        if replaced:
            self.model.take_over_streams(replaced)
        if self.iterator:
            self.model.inexact |= {"sampled", "unused"}
        self.requests = {}  # By purpose, the last plain request that is safe to repeat, and its reply.
        self.readers = {}  # By place, a plain reader's last request that got a batch.
        self._note_new_generation()

    def note_resume(self, settings):
        has_new_roles = settings["roles"] != self.model.settings["roles"]
        self.model.resume(settings)
        self.note_bytes()
        if has_new_roles:
            self.model.link_again()
            self.stream_names = {key: name for key, name in self.stream_names.items() if name in self.model.streams}
        self._forget_who_was_passed_over()

    def note_restart(self, *, was_killed):
        model, counters = self.model, self.buffer.info()["counters"]
        if was_killed:
            for name in _LOST_IN_A_KILL:
                assert counters[name] <= model.counters[name] or name in model.inexact, name
                model.counters[name] = counters[name]
        if isinstance(model, Queue):
            model.is_starved, model.starved_bounds = False, []
        elif was_killed:
            model.ratio.is_exact = False
            if model.is_prioritized:
                self._note_lost_priorities()
        self._forget_who_was_passed_over()

    def take_snapshot(self, label):
        self.close_iterator()
        self.check()
        self.buffer.snapshot(label, replace=True)
        self.snapshots[label] = copy.deepcopy(self.model)
        assert self.buffer.snapshots().keys() == self.snapshots.keys()

    def model_from(self, label):
        model = copy.deepcopy(self.snapshots[label])
        model.go_back()
        return model

    def restore(self, label):
        self.close_writers()
        self.close_iterator()
        self.client.restore(self.buffer.name, label)
        self.model, self.requests, self.readers, self.first_fresh_n = self.model_from(label), {}, {}, 0
        for stream in ("writer", *range(NUM_ENVS)):  # The next writers are others.
            self.model.streams.pop(stream, None)
        self._note_new_generation()
        self._forget_who_was_passed_over()

    def open_writers(self):
        if self.writer is None:
            self.writer = self.buffer.writer()
            self.vector_writer = self.buffer.writer(num_envs=NUM_ENVS, autoreset="next_step")

    def close_writers(self):
        if self.writer:
            self.writer.close(10)
            self.vector_writer.close(10)
            self.writer, self.vector_writer, self.fillers = None, None, set()
            for stream in ("writer", *range(NUM_ENVS)):
                self.model.cut(stream)
                del self.model.streams[stream]

    def close_iterator(self):
        if self.iterator:
            self.iterator.close()
            self.iterator = None
            assert_info(self.buffer.info(), self.model)
            self.model.inexact -= {"sampled", "unused"}

    def _note_new_generation(self):
        generation = self.buffer.info()["generation"]
        assert generation != self.generation
        self.generation = generation

    def _forget_who_was_passed_over(self):
        """From here on a row may count a second time."""
        if isinstance(self.model, Ring):
            assert self.buffer.info()["counters"]["passed_over"] == self.model.counters["passed_over"]
            self.model.counts_passed_over = False

    def _priorities(self):
        found = self.post("at", positions=list(range(len(self.model.rows))), details=True)["priorities"].tolist()
        return {row: None if math.isnan(value) else value for row, value in zip(self.model.rows, found, strict=True)}

    def _note_lost_priorities(self):
        """A priority that came with a row is never lost. One that came later may give way to an earlier one."""
        model, max_priority = self.model, self.buffer.info()["max_priority"]
        defaults = model.max_priorities
        for row, priority in self._priorities().items() if model.rows else ():
            if row.priority is not None and priority != row.priority:
                assert priority in row.earlier_priorities or (model.sequences and priority in defaults)
                row.set_priority(priority)
        assert 1 <= max_priority <= max(defaults)
        model.max_priorities = [*defaults, max_priority]
