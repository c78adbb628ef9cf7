"""Every feature in any order, on a real server that is stopped and killed, against the model in support/model.

To add an operation, teach it to the model and write a rule that does it to both. After each rule the buffer is
compared with its model. MODEL_SECONDS=600 runs fresh seeds for that long, and MODEL_SEED=n runs one of them again.
"""

import dataclasses
import itertools
import os
import secrets
import time
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, note, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import replaybank as rb
from model.comparisons import assert_drawn, assert_info, assert_rows, assert_values, has_probabilities
from model.plain import PlainClient, as_batch
from model.queue import Queue
from model.ring import Ring
from model.rows import NEWEST_VERSION, OTHER_ROLES, USUAL_ROLES, WRITABLE, columns, make_row, writable_values
from model.subject import NUM_ENVS, Subject
from servers import Server, eventually

SECONDS = float(os.environ.get("MODEL_SECONDS", 0))
SEED = os.environ.get("MODEL_SEED")
IS_LONG_RUN = bool(SECONDS or SEED)
EXAMPLES, STEPS = 11, 110
STEPS_PER_BUFFER = 15
STEPS_BETWEEN_SLOW_RULES = 70  # A restart or a compaction takes as long as a hundred other steps.
MOST_STEPS_BETWEEN_RESTARTS = 85
SILENT_SECONDS = 30

SITECUSTOMIZE = """
import sys
if "replaybank_server" in sys.orig_argv:
    from replaybank_server.persistence import journal
    from replaybank_server.persistence.files import blocks
    journal.SEGMENT_BYTES = blocks.FILE_BYTES = 2**12
"""

CAPACITIES = [7, 27, 12, 3, 2, 1]
PLACES = [0, 1, 2]  # For plain readers of a queue.
MAX_BYTES = [None, None, 8000, 12000]
# Hypothesis favours zeros and repeats, which would make for dull rows, so details come from a generator that it seeds.
randoms = st.randoms(use_true_random=True)
bounds = st.sampled_from([None, None, *range(1, NEWEST_VERSION + 2)])
sizes = st.sampled_from([2, 1, 3, 9])
places = st.sampled_from(PLACES)


def tuning(kind, random):
    chosen = {}
    if kind == "prioritized":
        chosen |= {"alpha": random.choice([1, 0.5]), "eps": random.choice([0, 0.01])}
    if kind != "queue" and random.random() < 0.3:
        chosen |= {"samples_per_insert": random.choice([0.5, 4]), "slack": 20}
    return chosen


def any_settings(kind, random):
    capacity = random.choices(CAPACITIES, [3, 3, 3, 1, 1, 1])[0]
    chosen = {"kind": kind, "capacity": capacity, "roles": random.choice([USUAL_ROLES, USUAL_ROLES, *OTHER_ROLES])}
    if kind == "queue":
        return chosen | {"capacity": max(capacity, NUM_ENVS), "min_size": random.choice([None, 1])}
    chosen |= {"min_size": min(random.choice([1, 1, 3]), capacity), "max_bytes": random.choice(MAX_BYTES), "seed": 0}
    if random.random() < 0.5:
        episodes, length = random.choice(["pad", "pad", "within", "across"]), min(random.randint(2, 4), capacity)
        stride = 1 if episodes == "within" else random.randint(1, length)
        chosen["sequences"] = rb.Sequences(length, stride, episodes, random.choice([[], ["pixels", "next_n"]]))
    return chosen | tuning(kind, random)


def on_a_ring(machine):
    return isinstance(machine.model, Ring)


def on_a_queue(machine):
    return isinstance(machine.model, Queue)


def has_rows(machine):
    return bool(machine.model.rows)


def now_and_then(machine):
    return machine.fast_steps % 3 == 0


def may_be_slow(machine):
    return machine.fast_steps >= STEPS_BETWEEN_SLOW_RULES


class Machine(RuleBasedStateMachine):
    """Has a buffer of each kind, so that one restart tests three. The rules act on `subject`."""

    def __init__(self, server):
        super().__init__()
        self.server = server
        self.client, self.plain = rb.connect(server.url, timeout=30), PlainClient(server.url)
        self.subjects = []
        self.n = 0
        self.fast_steps = 0

    @initialize(random=randoms)
    def create(self, random):
        for kind in ("circular", "prioritized", "queue"):
            self.subjects.append(Subject(self.client, self.plain, kind, any_settings(kind, random)))
        self.subject, self.random = random.choice(self.subjects), random
        note(f"# starting with {self.model.settings}")
        self.may_fall_silent = IS_LONG_RUN and random.random() < 0.04  # It takes as long as twenty examples.

    def teardown(self):
        for subject in self.subjects:
            for opened in filter(None, (subject.writer, subject.vector_writer)):
                with suppress(rb.ReplayError):  # After a failure it may be stuck.
                    opened.close(1)
            if subject.iterator:
                subject.iterator.close()
        for name in self.client.buffers():
            self.client.delete(name)
        self.client.close()
        self.plain.close()

    @invariant()
    def agrees_with_the_model(self):
        self.subject.check()
        if on_a_ring(self) and not self.model.ratio.samples_per_insert and self.model.can_sample(self.subject.bound):
            has_returns = not self.model.sequences and all(row.has_stream for row in self.model.rows)
            self.sample_from_both(8, self.subject.bound, {"n_step": 3, "gamma": 0.5} if has_returns else {})
        self.move_on()

    def move_on(self):
        """Hypothesis leaves some rules out of each example, but every example needs traffic and a restart."""
        self.fast_steps += 1
        if self.fast_steps % STEPS_PER_BUFFER == 0:
            self.subject = self.subjects[self.subjects.index(self.subject) - 1]
            note(f"# on to '{self.buffer.name}' with {self.model.settings}")
        if self.fast_steps == MOST_STEPS_BETWEEN_RESTARTS:
            options = {"how": self.random.choice(["kill", "stop"]), "compacts": self.random.random() < 0.5}
            note(f"# restart with {options}")
            self.restart(**options)
        if self.fast_steps % 2:
            self.carry_on_traffic(self.random)

    def carry_on_traffic(self, random):
        choices = [
            (self.append, {"letter": random.choice("ab"), "count": random.randint(1, 4), "random": random}),
            (self.append_over_http, {"letters": "aba", "is_cut": False, "random": random}),
            (self.write_a_vector, {"count": 1, "random": random}),
        ]
        if self.subject.writer:
            choices += [(self.end_streams, {"how": "reset some", "envs": {random.randrange(NUM_ENVS)}})]
        if on_a_queue(self) and has_rows(self):
            choices += 2 * [(self.take_over_http, {"place": place, "size": 1, "bound": None}) for place in PLACES]
        if on_a_queue(self) and len(self.model.batches) > 1:
            choices += 8 * [(self.settle_over_http, {"how": "give back", "random": random})]
        if self.fast_steps % 8 == 1:
            choices += [(self.snapshot, {"label": "x"})]
            choices += [(self.restore, {"forks": False, "random": random})] * bool(self.subject.snapshots)
        if self.model.is_prioritized and has_rows(self):
            choices += [(self.update_priorities, {"random": random})]
        if on_a_ring(self) and has_rows(self):
            choices += [(self.write_back, {"names": {self.model.reward, "pixels"}, "random": random})]
        action, options = random.choice(choices)
        note(f"# {action.__name__} with {options}")
        action(**options)

    @property
    def buffer(self):
        return self.subject.buffer

    @property
    def model(self):
        return self.subject.model

    def new_rows(self, count, random):
        self.n += count
        return [make_row(n + 1, random) for n in range(self.n - count, self.n)]

    def any_priorities(self, count, random):
        """Half of the time None."""
        if self.model.is_prioritized and random.random() < 0.5:
            return [float(random.choice([0, 0.5, 1, 2, 3, random.randint(4, 40)])) for _ in range(count)]
        return None

    def any_ids(self, random):
        """Some twice, and some of rows that are gone or yet to come."""
        return [random.randint(self.model.rows[0].id - 2, self.model.next_id) for _ in range(random.randint(1, 6))]

    def send_repeatably(self, purpose, method, route, message):
        reply = self.subject.call(method, route, message)
        self.subject.requests[purpose] = (method, route, message), reply
        return reply

    # Adding rows

    @rule(letter=st.sampled_from(["a", "b", "a", "b", None]), count=st.sampled_from([3, 1, 2, 5, 15]), random=randoms)
    def append(self, letter, count, random):
        stream = self.subject.stream_name(letter or (self.model.sequences and "a"))
        rows, priorities = self.new_rows(count, random), self.any_priorities(count, random)
        options = {"priorities": priorities, "stream": stream, "timeout": 0}
        is_taken = self.model.takes_append(count)
        if is_taken:
            ids = self.buffer.append(columns([row.values for row in rows]), **options)
            self.subject.note_append(list(zip(rows, [stream] * count, priorities or [None] * count, strict=True)))
            assert ids.tolist() == [row.id for row in rows]
        elif is_taken is False:
            with pytest.raises(rb.Timeout):
                self.buffer.append(columns([row.values for row in rows]), **options)

    @rule(letters=st.text("ab", min_size=1, max_size=6), is_cut=st.booleans(), random=randoms)
    def append_over_http(self, letters, is_cut, random):
        if not self.model.takes_append(len(letters)):
            return
        rows, streams = self.new_rows(len(letters), random), [self.subject.stream_name(letter) for letter in letters]
        message = {"rows": columns([row.values for row in rows]), "stream": streams, "timeout": 0}
        message |= {"cut": [is_cut] + [False] * (len(rows) - 1), "writer": 7, "sequence": self.subject.serial()}
        reply = self.send_repeatably("append", "POST", "/append", message)
        if is_cut:
            self.model.cut(streams[0])
        self.subject.note_append([(row, stream, None) for row, stream in zip(rows, streams, strict=True)])
        assert reply == {"first_id": rows[0].id, "count": len(rows)}

    @rule(count=st.integers(1, 4), random=randoms)
    def write(self, count, random):
        self.subject.open_writers()
        for row in self.new_rows(count, random):
            if not self.model.takes_append(1):
                return
            (priority,), skip = self.any_priorities(1, random) or [None], random.random() < 0.1
            self.subject.writer.add(row.values, priority=priority, skip=skip)
            self.subject.writer.flush(10)
            if skip:
                self.model.cut("writer")
            else:
                self.subject.note_append([(row, "writer", priority)])

    @rule(count=st.integers(1, 3), random=randoms)
    def write_a_vector(self, count, random):
        subject = self.subject
        subject.open_writers()
        for _ in range(count):
            if not self.model.takes_append(NUM_ENVS):
                return
            rows, priorities = self.new_rows(NUM_ENVS, random), self.any_priorities(NUM_ENVS, random)
            skip = [random.random() < 0.1 for _ in rows]
            subject.vector_writer.add(columns([row.values for row in rows]), priority=priorities, skip=skip)
            subject.vector_writer.flush(10)
            real = [env for env in range(NUM_ENVS) if env not in subject.fillers]
            subject.note_append([(rows[env], env, priorities and priorities[env]) for env in real if not skip[env]])
            for env in real:
                rows[env].take_flags(self.model.settings["roles"])
                if skip[env]:
                    self.model.cut(env)
            subject.fillers = {env for env in real if rows[env].ends}

    @precondition(lambda self: self.subject.writer)
    @rule(how=st.sampled_from(["cut", "reset", "reset some", "close"]), envs=st.sets(st.integers(0, NUM_ENVS - 1)))
    def end_streams(self, how, envs):
        subject = self.subject
        if how == "close":
            subject.close_writers()
        elif how == "reset some":
            subject.vector_writer.reset([env in envs for env in range(NUM_ENVS)])
            subject.vector_writer.flush(10)
            subject.fillers -= envs
            for env in envs:
                self.model.reset(env)
        else:
            getattr(subject.writer, how)()
            subject.writer.flush(10)
            getattr(self.model, how)("writer")

    # Rings

    @precondition(on_a_ring)
    @rule(size=sizes, asked=st.lists(bounds, min_size=1, max_size=3), n_step=st.integers(0, 4), random=randoms)
    def sample(self, size, asked, n_step, random):
        returns = {}
        if n_step and not self.model.sequences:
            returns = {"n_step": n_step, "gamma": random.choice([0.5, 1, 0])}  # Whose powers are exact.
        for bound in asked:
            self.sample_from_both(size, bound, returns)

    def sample_from_both(self, size, bound, returns):
        ring, options = self.model, returns | {"min_version": bound, "timeout": 0}
        self.subject.bound = bound
        if returns.get("n_step", 1) > 1 and not all(row.has_stream for row in ring.rows):
            with pytest.raises(rb.InvalidRequest):
                self.buffer.sample(size, **options)
        elif not ring.can_sample(bound):
            with pytest.raises(rb.Timeout):
                self.buffer.sample(size, **options)
            ring.note_timeout(bound)
        else:
            batch, probabilities = self.buffer.sample(size, **options), ring.probabilities(bound)
            assert len(batch) == size and has_probabilities(batch, probabilities)
            assert_drawn(batch, ring, bound, **returns)
            weights = (min(probabilities.values()) / batch.probabilities) ** 0.4
            np.testing.assert_allclose(batch.weights(0.4, "buffer"), weights, rtol=1e-5)
            ring.note_batch(size, bound)

    @precondition(lambda self: on_a_ring(self) and self.model.can_sample())
    @rule(size=sizes, bound=bounds)
    def sample_again_for_a_lost_reply(self, size, bound):
        ring, reader = self.model, self.subject.serial()
        if not ring.can_sample(bound):
            return
        for _ in range(2):
            reply = self.subject.post(
                "sample", batch_size=size, min_version=bound, reader=reader, sequence=1, timeout=0
            )
            assert_drawn(as_batch(reply), ring, bound)
            assert has_probabilities(as_batch(reply), ring.probabilities(bound))
            assert reply["drawable"] == len(ring.drawable(bound))
        ring.note_batch(size, bound)
        ring.counters["sampled"] += size
        ring.counters["unused"] += size

    @precondition(lambda self: on_a_ring(self) and self.model.can_sample())
    @rule(count=st.integers(1, 5), prefetch=st.sampled_from([2, 0, 1]), bound=bounds, random=randoms)
    def learn(self, count, prefetch, bound, random):
        ring, size, updates = self.model, 2, []
        if ring.lacks_rows(bound) or ring.ratio.holds_learners((count + prefetch) * size * ring.length):
            return
        with self.buffer.batches(size, prefetch=prefetch, min_version=bound, timeout=10) as batches:
            for batch in itertools.islice(batches, count):
                assert_drawn(batch, ring, bound)
                # Updates ride on requests, so the latest may be on their way, and overtake one another.
                arrived = max(len(updates) - prefetch, 0)
                choices = [[update] for update in updates[:arrived]] + [[update, []] for update in updates[arrived:]]
                outcomes = (itertools.chain(*outcome) for outcome in itertools.product(*choices))
                assert any(has_probabilities(batch, ring.probabilities(bound, outcome)) for outcome in outcomes)
                ring.note_batch(size, bound)
                if ring.is_prioritized:
                    # None above the default, which one that is overtaken would not raise.
                    priorities = [random.choice([0.25, 0.5, 1.0]) for _ in range(size)]
                    batch.update_priorities(priorities)
                    updates.append(list(zip(batch.ids.tolist(), priorities, strict=True)))
        counters, before = self.buffer.info()["counters"], ring.counters["updated"]
        ring.update_priorities(list(itertools.chain(*updates)))
        assert before <= counters["updated"] <= ring.counters["updated"]
        ring.counters["updated"] = counters["updated"]
        if not self.subject.iterator:
            unused = counters["unused"] - ring.counters["unused"]
            assert 0 <= unused <= prefetch * size
            ring.counters["sampled"] += unused
            ring.counters["unused"] += unused

    @precondition(lambda self: on_a_ring(self) and self.model.can_sample() and not self.model.ratio.samples_per_insert)
    @rule()
    def draw_from_an_iterator_that_stays_open(self):
        """Its batches were drawn at some earlier time, so only what never changes can be compared."""
        subject = self.subject
        if subject.iterator is None:
            subject.iterator = self.buffer.batches(3, timeout=10)
            self.model.inexact |= {"sampled", "unused"}
        batch = next(subject.iterator)
        numbers, next_numbers = (batch[name].reshape(3, -1)[:, 0] for name in ("n", "next_n"))
        assert np.array_equal(numbers, -next_numbers)
        assert numbers.min() >= subject.first_fresh_n

    @precondition(lambda self: self.model.is_prioritized and has_rows(self))
    @rule(random=randoms)
    def update_priorities(self, random):
        pairs = [(row_id, random.choice([0, 0.5, 2, random.randint(3, 60)])) for row_id in self.any_ids(random)]
        ids, priorities = map(list, zip(*pairs, strict=True))
        assert self.buffer.update_priorities(ids, priorities) == self.model.update_priorities(pairs)

    @precondition(lambda self: on_a_ring(self) and has_rows(self))
    @rule(names=st.sets(st.sampled_from(WRITABLE), min_size=1), random=randoms)
    def write_back(self, names, random):
        ids = self.any_ids(random)
        sources = [writable_values(random.randint(1, self.n + 9)) for _ in ids]
        self.write_back_to_both(ids, [{name: source[name] for name in sorted(names)} for source in sources])

    def write_back_to_both(self, ids, values):
        assert self.buffer.update(ids, columns(values)) == self.model.write_back(list(zip(ids, values, strict=True)))
        self.subject.note_bytes()

    @precondition(has_rows)
    @rule(random=randoms)
    def get(self, random):
        rows = random.choices(self.model.rows, k=3)
        assert_rows(self.buffer.get([row.id for row in rows]), rows)
        with pytest.raises(rb.NotFound):
            self.buffer.get([self.model.rows[0].id - 1])

    @precondition(lambda self: now_and_then(self) and self.model.rows)
    @rule()
    def export(self):
        path = self.server.data_dir.with_suffix(".npz")
        assert self.buffer.export(path, overwrite=True).rows == len(self.model.rows)
        # Without the bound, which the same rows may pass when they are compressed anew.
        copy = self.client.import_dataset("copy", path, if_exists="replace", max_bytes=None)
        assert_values(copy.at(slice(None)).data, [row.values for row in self.model.rows])

    @precondition(lambda self: self.may_fall_silent and on_a_ring(self) and self.model.pads and has_rows(self))
    @rule()
    def fall_silent(self):
        time.sleep(SILENT_SECONDS + 4)
        self.may_fall_silent = False
        for subject in self.subjects:
            if isinstance(subject.model, Ring):
                subject.model.fall_silent()

    # Queues

    def take_from_both(self, reader, size, bound, take):
        """Whether there was a batch."""
        rows = self.model.take(reader, size, bound)
        if rows is None:
            with pytest.raises(rb.Timeout):
                take()
        else:
            assert_rows(take(), rows)
        return rows is not None

    @precondition(on_a_queue)
    @rule(size=sizes, bound=bounds)
    def take(self, size, bound):
        size = min(size, self.model.capacity)
        self.take_from_both("sample", size, bound, lambda: self.buffer.sample(size, min_version=bound, timeout=0))
        self.model.acknowledge("sample")

    @precondition(lambda self: on_a_queue(self) and has_rows(self))
    @rule(size=sizes, asked=st.lists(bounds, min_size=1, max_size=2), fails=st.booleans())
    def take_in_a_loop(self, size, asked, fails):
        size = min(size, self.model.capacity)
        with suppress(ZeroDivisionError), self.buffer.batches(size, timeout=0) as batches:
            for bound in asked:
                batches.min_version = bound
                self.take_from_both("loop", size, bound, lambda: next(batches))
            if fails:
                self.model.give_back("loop")
                raise ZeroDivisionError
        self.model.acknowledge("loop")

    @precondition(on_a_queue)
    @rule(place=places, size=sizes, bound=bounds)
    def take_over_http(self, place, size, bound):
        subject, size = self.subject, min(size, self.model.capacity)
        last = subject.readers.get(place) or {"reader": subject.serial(), "sequence": 0}
        request = last | {"sequence": last["sequence"] + 1, "batch_size": size, "min_version": bound, "timeout": 0}
        if self.take_from_both(place, size, bound, lambda: as_batch(subject.post("sample", **request))):
            subject.readers[place] = request

    @precondition(lambda self: on_a_queue(self) and self.model.batches)
    @rule(how=st.sampled_from(["give back", "ask again", "acknowledge"]), random=randoms)
    def settle_over_http(self, how, random):
        place = random.choice(sorted(self.model.batches))
        request = self.subject.readers[place]
        if how == "ask again":
            assert_rows(as_batch(self.subject.post("sample", **request)), self.model.batches[place])
            return
        del self.subject.readers[place]
        if how == "acknowledge":
            self.subject.post("acknowledge", reader=request["reader"], sequence=request["sequence"])
            self.model.acknowledge(place)
        else:
            self.subject.post("acknowledge", reader=request["reader"], sequence=request["sequence"] - 1)
            self.model.give_back(place)

    # Whole buffers

    @precondition(lambda self: self.subject.requests)
    @rule()
    def repeat_requests(self):
        self.subject.repeat_requests()

    @precondition(lambda self: self.model.counters["appended"] > 8)
    @rule(
        how=st.sampled_from(["clear", "clear over http", "replace", "replace over http", "start anew"]), random=randoms
    )
    def drop_the_rows(self, how, random):
        subject, chosen, nonce = self.subject, self.model.settings, f"nonce{self.subject.serial()}"
        if how == "clear":
            self.buffer.clear()
            subject.note_clear()
        elif how == "clear over http":
            self.send_repeatably("clear", "POST", "/clear", {"nonce": nonce})
            subject.note_clear()
        elif how == "replace over http":
            message = chosen | {"if_exists": "replace", "nonce": nonce}
            if self.model.sequences:
                message["sequences"] = dataclasses.asdict(self.model.sequences)
            subject.call("PUT", "", message)
            subject.note_replace(chosen)
            self.send_repeatably("replace", "PUT", "", message)
        else:
            if how == "start anew":
                subject.close_writers()
                subject.close_iterator()
                chosen = any_settings(chosen["kind"], random)
            subject.buffer = self.client.create(self.buffer.name, if_exists="replace", **chosen)
            subject.note_replace(chosen)
        if not how.endswith("over http"):  # The client cannot know of the others.
            subject.first_fresh_n = self.n + 1

    @rule(random=randoms)
    def resume(self, random):
        subject, model, kind = self.subject, self.model, self.model.settings["kind"]
        kept = {key: value for key, value in model.settings.items() if key not in ("samples_per_insert", "slack")}
        chosen = kept | tuning(kind, random) if random.random() < 0.3 else dict(model.settings)
        chosen |= self.any_new_layout(random)
        if on_a_queue(self) and chosen["capacity"] < min(model.capacity, len(model.rows)):
            with pytest.raises(rb.Conflict):
                self.client.create(self.buffer.name, if_exists="resume", **chosen)
            return
        if chosen.get("samples_per_insert"):  # When its prefetches are charged is not for the model to know.
            subject.close_iterator()
        if chosen["roles"] != model.settings["roles"]:  # A vector writer finds its fillers by the roles that it knows.
            subject.close_writers()
        subject.check()  # For the counters that the model has to look up, and that must not change now.
        subject.buffer = self.client.create(self.buffer.name, if_exists="resume", **chosen)
        subject.note_resume(chosen)

    def any_new_layout(self, random):
        model, capacity = self.model, random.choice(CAPACITIES[:4])
        if on_a_queue(self):
            # Whether rows that are with readers count as held is left open, as is a queue that was overfull already.
            is_clear = capacity >= len(model.rows) + model.unacknowledged or capacity < min(
                len(model.rows), model.capacity
            )
            return {"capacity": capacity} if is_clear else {"capacity": model.capacity}
        choices = [{}, {"roles": random.choice([USUAL_ROLES, *OTHER_ROLES])}]
        if model.settings["min_size"] == 1:  # Beyond that, sampling would depend on whether it still counts as full.
            choices += [{"capacity": max(capacity, model.length)}, {"max_bytes": random.choice(MAX_BYTES)}]
        return random.choice(choices)

    @precondition(now_and_then)
    @rule(replaces=st.booleans())
    def rename(self, replaces):
        subject, old = self.subject, self.buffer.name
        subject.close_writers()
        subject.close_iterator()
        new = f"{self.model.settings['kind']}{subject.serial()}"
        if replaces:
            self.client.create(new, capacity=1).append({"other": [1]})
        message = {"to": new, "replace": replaces, "nonce": secrets.token_hex(8)}
        for _ in range(2):
            subject.post("rename", **message)
        assert old not in self.client.buffers()
        subject.buffer = self.client.buffer(new, timeout=0)
        subject.requests.pop("replace", None)  # Under another name it would be another request.
        if on_a_queue(self):
            self.model.lose_readers()
            subject.readers = {}

    @precondition(now_and_then)
    @rule(label=st.sampled_from(["x", "y"]))
    def snapshot(self, label):
        self.subject.take_snapshot(label)

    @precondition(lambda self: self.subject.snapshots)
    @rule(forks=st.booleans(), random=randoms)
    def restore(self, forks, random):
        subject, label = self.subject, random.choice(sorted(self.subject.snapshots))
        if not forks:
            subject.restore(label)
            return
        fork, model = self.client.restore(self.buffer.name, label, into="fork"), subject.model_from(label)
        assert_info(fork.info(), model)
        assert_rows(fork.at(slice(None)), model.rows)
        self.client.delete("fork")

    # The server

    @precondition(may_be_slow)
    @rule(how=st.sampled_from(["kill", "stop"]), compacts=st.booleans())
    def restart(self, how, compacts):
        if compacts:
            self.compact()
        for subject in self.subjects:
            subject.check()
        if how == "kill":
            self.server.kill()
        else:
            assert self.server.stop() in (0, -15)
        self.server.start()
        for subject in self.subjects:
            subject.note_restart(was_killed=how == "kill")
            subject.repeat_requests()
            subject.check()
        self.fast_steps = 0

    @precondition(may_be_slow)
    @rule()
    def compact(self):
        """Fills the rings' logs with write-backs of which the last undoes the others."""
        filler, current = [{"text": f"{i:04}" * 25} for i in range(2500)], self.subject
        rings = [subject for subject in self.subjects if isinstance(subject.model, Ring) and subject.model.rows]
        for self.subject in rings:
            row = self.model.rows[-1]
            self.write_back_to_both([row.id] * (len(filler) + 1), [*filler, {"text": row.values["text"]}])
        self.subject = current
        eventually(lambda: all(subject.buffer.info()["bytes"]["disk"] < 200_000 for subject in rings))
        self.fast_steps = (
            STEPS_BETWEEN_SLOW_RULES - 15
        )  # So that a restart soon finds compacted rows and a log after it.


@pytest.fixture
def server(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    server = Server(tmp_path / "data", env={"PYTHONPATH": path}).start()
    yield server
    server.kill()


def seeds():
    if SEED or not SECONDS:
        yield int(SEED or 0)
        return
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        yield secrets.randbits(32)


@pytest.mark.timeout(0 if IS_LONG_RUN else 240)
def test_the_server_agrees_with_the_model(server):
    options = settings(
        max_examples=EXAMPLES,
        stateful_step_count=STEPS,
        database=None,
        deadline=None,
        # Shrinking takes minutes, so it waits until someone asks for the seed.
        phases=[Phase.generate, Phase.shrink] if SEED else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    for number in seeds():
        try:
            run_state_machine_as_test(seed(number)(lambda: Machine(server)), settings=options)
        except BaseException as error:
            error.add_note(f"MODEL_SEED={number} runs this again, and shrinks it")
            raise
