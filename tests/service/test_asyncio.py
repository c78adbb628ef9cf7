import asyncio

import numpy as np
import pytest

import replaybank as rb
from checks import film, numbered


def test_the_plain_calls(proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "http://127.0.0.1:1")
    frames = film(3, (400, 400))

    async def main():
        async with rb.connect_async(proxy.url) as client:
            found = asyncio.create_task(client.buffer("a"))
            buffer = await client.create("a", capacity=9, kind="prioritized", eps=0)
            sample = asyncio.create_task((await found).sample(3))
            ids = await buffer.append(numbered(3) | {"frame": frames})
            batch = await sample
            assert np.array_equal(batch["frame"], frames[batch["n"]]) and batch["frame"].flags.writeable
            assert await batch.update_priorities(batch["n"] == 1) == (3, 0)
            assert (await buffer.sample(3))["n"].tolist() == [1, 1, 1]
            await buffer.update(ids[:1], {"n": [7]})
            assert (await buffer.get(ids[:1]))["n"] == (await buffer.at([0]))["n"] == 7
            await buffer.clear()
            proxy.drop_replies(2)
            await buffer.append(numbered(3) | {"frame": frames})
            assert ((await buffer.info())["size"], proxy.faults) == (3, 2)
            version = await client.publish("async", [np.ones(100_000)])
            assert (await client.fetch("async"))[0] == version
            with pytest.raises(rb.Timeout, match="3 of 5"):
                await buffer.sample(5, timeout=0.01)
            await client.delete("a")
            assert await client.buffers() == {}

    asyncio.run(main())


def test_a_cancelled_read_gives_its_batch_back(proxy):
    async def main():
        async with rb.connect_async(proxy.url) as client:
            queue = await client.create("q", capacity=9, kind="queue")
            await queue.append(numbered(2))
            delays = [1.0]
            proxy.on_reply = lambda data: delays.pop() if delays else None
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(queue.sample(2), 0.3)
            assert (await queue.sample(2, timeout=5))["n"].tolist() == [0, 1]

    asyncio.run(main())
