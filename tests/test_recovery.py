"""What recovery gives, against the buffer that wrote the files."""

import asyncio
import shutil
from pathlib import Path

import numpy as np
import pytest

from banks import SETTINGS, OpenBank, act, contents, create
from replaybank_server.persistence.salvage import salvage
from stored.sample import check


@pytest.fixture(autouse=True)
def small_segments(monkeypatch):
    monkeypatch.setattr("replaybank_server.persistence.journal.SEGMENT_BYTES", 5000)
    monkeypatch.setattr("replaybank_server.persistence.snapshot._SLICE_BYTES", 1000)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


async def live(bank, settings, rng, actions):
    hosted = create(bank, settings)
    for _ in range(actions):
        await act(hosted, rng)
        if rng.random() < 0.03 and hosted.buffer.store and not hosted.buffer.queue:
            compaction = asyncio.create_task(hosted.journal.compact())
            while not compaction.done():  # The buffer changes under the snapshot.
                await asyncio.wait([compaction], timeout=1e-4)
                await act(hosted, rng)
            compaction.result()
        elif rng.random() < 0.1:
            await hosted.journal.keep_up()
    await hosted.journal.keep_up(closing=True)
    return contents(hosted.buffer)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("seed", range(4))
def test_recovery_gives_the_same_buffer(tmp_path, settings, seed):
    rng, expected = np.random.default_rng(seed), None
    for _ in range(8):
        with OpenBank(tmp_path) as bank:
            assert not bank.unreadable
            if expected:
                np.testing.assert_equal(contents(bank.hosted["a"].buffer), expected)
            expected = asyncio.run(live(bank, settings, rng, rng.integers(1, 80)))
    assert len(list(tmp_path.glob("buffers/*/*"))) < 12


def history(path, settings, actions):
    """The buffer's contents after each change, none of which is synced."""

    async def run(hosted, rng):
        states = [None]
        for _ in range(actions):
            await act(hosted, rng)
            states.append(hosted.buffer.store and contents(hosted.buffer)["ids"].tolist())
        return states

    with OpenBank(path) as bank:
        return asyncio.run(run(create(bank, settings), np.random.default_rng(0)))


@pytest.mark.parametrize("zeros", [False, True])
def test_a_power_cut_leaves_an_earlier_state(tmp_path, zeros):
    states = history(tmp_path / "whole", SETTINGS[0], 40)
    segments = sorted(path.relative_to(tmp_path / "whole") for path in tmp_path.glob("whole/buffers/*/*.new"))
    assert len(segments) > 2
    rng = np.random.default_rng(0)
    for trial in range(60):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(trial))
        path = copy / (segments[-1] if zeros else rng.choice(segments))
        data = path.read_bytes()
        kept = rng.integers(len(data)) // 512 * 512 if zeros else rng.integers(len(data))
        path.write_bytes(data[:kept] + bytes(len(data) - kept) * zeros)
        with OpenBank(copy) as bank:
            assert not bank.unreadable
            buffer = bank.hosted["a"].buffer if bank.hosted else None
            assert buffer is None or buffer.store is None or contents(buffer)["ids"].tolist() in [[], *states]


@pytest.mark.parametrize("settings", SETTINGS)
def test_any_damage_is_noticed_and_can_be_salvaged(tmp_path, settings):
    rng = np.random.default_rng(1)
    with OpenBank(tmp_path / "whole") as bank:
        expected = asyncio.run(live(bank, settings, rng, 150))
    names = sorted(path.relative_to(tmp_path / "whole") for path in tmp_path.glob("whole/buffers/*/*"))
    salvaged = 0
    for trial in range(25):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(trial))
        path = copy / rng.choice(names)
        data = bytearray(path.read_bytes())
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
        path.write_bytes(data)
        with (opened := OpenBank(copy)) as bank:
            assert str(path) in bank.unreadable["a"] and path.read_bytes() == data
            salvage(opened.data, "a", 10**8)
        with OpenBank(copy) as bank:
            salvaged += len(contents(bank.hosted["a"].buffer)["ids"])
    assert salvaged >= 25 / 2 * len(expected["ids"])


def test_a_missing_segment_is_noticed(tmp_path):
    history(tmp_path / "whole", {"capacity": 1000}, 25)
    for path in tmp_path.glob("whole/buffers/*/*.new"):
        path.rename(path.with_suffix(".log"))
    for trial, name in enumerate(sorted(tmp_path.glob("whole/buffers/*/*.log"))[:-1]):
        copy = shutil.copytree(tmp_path / "whole", tmp_path / str(trial))
        (copy / name.relative_to(tmp_path / "whole")).unlink()
        with OpenBank(copy) as bank:
            assert "missing" in bank.unreadable["a"]
    assert trial > 0


def test_the_committed_sample_of_each_format_opens(tmp_path):
    samples = list(Path(__file__).parent.glob("stored/format-*"))
    assert samples
    for sample in samples:
        check(shutil.copytree(sample, tmp_path / sample.name))
