import numpy as np
import pytest

from checks import film
from replaybank.protocol.blocks.places import OFFSET_BITS
from replaybank.protocol.rows.packer import Packer
from replaybank.protocol.schema.roles import first_schema
from replaybank_server.core.settings import Settings
from replaybank_server.core.tables.kinds import design_table
from replaybank_server.persistence.files.blocks import BlockFiles
from replaybank_server.persistence.placing import place_blocks


@pytest.mark.parametrize("seed", range(3))
def test_handles_are_reused_and_each_file_s_live_bytes_are_counted(tmp_path, monkeypatch, seed):
    monkeypatch.setattr("replaybank_server.persistence.files.blocks.FILE_BYTES", 20_000)
    rng, files = np.random.default_rng(seed), BlockFiles(tmp_path)
    schema = first_schema({"frame": film(1, (40, 40)), "text": [b""]}, None, batched=True)
    store, packer, peak = design_table(Settings(capacity=200), schema).build(0, 10**6).store, Packer(schema), 0
    for turn in range(100):
        count = rng.integers(1, 100)
        text = [rng.bytes(size) for size in rng.integers(0, 900, count)]
        chunk = packer.pack_chunk({"frame": film(count, (40, 40), turn % 30), "text": text})
        store.place(place_blocks(store, chunk, files))
        peak = max(peak, store.blocks)
        for pool in store.pools:
            extents = np.concatenate(list(pool.all_extents()))
            by_file = np.bincount(extents["place"] >> OFFSET_BITS, extents["size"], len(pool.live_bytes))
            assert np.array_equal(by_file, pool.live_bytes) and pool.file_bytes == extents["size"].sum()
    assert sum(pool.handles for pool in store.pools) < 1.2 * peak
    store.evict_to(store.end)
    assert [(pool.blocks, pool.file_bytes, pool.referenced_bytes) for pool in store.pools] == [(0, 0, 0)] * 2
