import numpy as np
import pytest

from checks import film
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.roles import first_schema
from replaybank_server.core.settings import Settings
from replaybank_server.core.tables.kinds import design_table


@pytest.mark.parametrize("seed", range(3))
def test_memory_is_reused_and_an_emptied_pool_holds_nothing(seed):
    rng = np.random.default_rng(seed)
    schema = first_schema({"frame": film(1, (40, 40)), "text": [b""]}, None, batched=True)
    store, packer, peaks = design_table(Settings(capacity=200), schema).build(0, 10**8).store, Packer(schema), []
    for turn in range(100):
        count = rng.integers(1, 100)
        text = [rng.bytes(size) for size in rng.integers(0, 900, count)]
        store.place(packer.pack_chunk({"frame": film(count, (40, 40), turn % 30), "text": text}))
        peaks.append(sum(pool.used_bytes for pool in store.pools))
    assert sum(pool.resident_bytes for pool in store.pools) < 1.2 * max(peaks)
    store.evict_to(store.end)
    assert [(pool.blocks, pool.used_bytes, pool.referenced_bytes) for pool in store.pools] == [(0, 0, 0)] * 2
