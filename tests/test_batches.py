import numpy as np
import pytest

import replaybank as rb
from checks import numbered, probabilities
from servers import eventually


@pytest.fixture
def buffer(prioritized):
    buffer = prioritized()
    buffer.append(numbered(4))
    return buffer


@pytest.mark.parametrize("prefetch", [0, 1, 2, 5])
def test_updates_ride_on_later_requests(buffer, prefetch):
    with buffer.batches(4, prefetch=prefetch) as batches:
        batch = next(batches)
        batch.update_priorities(batch["n"] == 2)
        later = [next(batches)["n"].tolist() for _ in range(prefetch + 3)]
    assert later[-1] == [2] * 4


def test_leaving_the_loop_sends_the_last_update(buffer):
    for batch in buffer.batches(4):
        given = batch["n"] + 1.0
        batch.update_priorities(given)
        given[:] = 0
        break
    assert probabilities(buffer) == {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4}
    batch.update_priorities(np.ones(4))
    assert probabilities(buffer) == dict.fromkeys(range(4), 0.25)


def test_no_more_is_drawn_than_was_asked_for(buffer):
    with buffer.batches(4, prefetch=2) as batches:
        next(batches)
        eventually(lambda: buffer.info()["counters"]["sampled"] == 12)
    assert list(batches) == []


def test_the_iterator_goes_on_after_a_timeout(circular):
    buffer = circular()
    with buffer.batches(2, timeout=0.05) as batches:
        with pytest.raises(rb.Timeout):
            next(batches)
        buffer.append(numbered(1))
        assert next(batches)["n"].tolist() == [0, 0]
