"""The state workloads through each of the other interfaces."""

import asyncio
import http.client
import importlib.util
import json
import subprocess
import sys
from collections.abc import Callable

import msgpack
import numpy as np

import replaybank as rb
from benchmarks.checks.rigs import Figures, atari_steps, filled_with_states, learner, rate
from benchmarks.trial import data
from benchmarks.trial.servers import logged_server


def _typed(array: np.ndarray) -> dict[str, object]:
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}


_FORMATS = {
    "msgpack": (lambda message: msgpack.packb(message, default=_typed), msgpack.unpackb),
    "json": (lambda message: json.dumps(message, default=np.ndarray.tolist), json.loads),
}


def _plain(url: str, form: str) -> Callable[..., dict]:
    connection, (encode, decode) = http.client.HTTPConnection(url.removeprefix("http://")), _FORMATS[form]

    def call(verb: str, **message: object) -> dict:
        connection.request("POST", f"/v1/buffers/a/{verb}", encode(message), {"content-type": f"application/{form}"})
        reply = decode(connection.getresponse().read())
        if "error" in reply:
            raise RuntimeError(reply)
        return reply

    return call


def measure() -> Figures:
    rows = data.state_rows(64)
    with logged_server() as client, asyncio.Runner() as loop:
        buffer = filled_with_states(client, "a", 1_000_000)
        remote = loop.run(rb.connect_async(client.url).buffer("a"))

        async def learn() -> None:
            await (await remote.sample(256)).update_priorities(data.new_priorities(256))

        yield "asyncio: append 64", 64 * rate(lambda: loop.run(remote.append(rows))), "rows/s"
        yield "asyncio: sample 256 and update", rate(lambda: loop.run(learn())), "batches/s"
        for form in _FORMATS:
            call, update = _plain(client.url, form), {"ids": [], "priorities": []}

            def step(call: Callable[..., dict] = call, update: dict = update) -> None:
                update.update(ids=call("sample", batch_size=256, update=update)["ids"], priorities=np.ones(256))

            yield f"Plain {form}: append 64", 64 * rate(lambda call=call: call("append", rows=rows)), "rows/s"
            yield f"Plain {form}: sample 256 with an update", rate(step), "batches/s"

        ids = buffer.sample(256).ids
        yield "`get` of 256", rate(lambda: buffer.get(ids)), "calls/s"
        latents = {"obs": np.zeros((256, 17), np.float32)}
        yield "`update` of one field of 256", rate(lambda: buffer.update(ids, latents)), "calls/s"
        yield "`info`", rate(buffer.info), "calls/s"
        command = [sys.executable, "-m", "replaybank", "info", "a", "--url", client.url]
        yield "`replaybank info`", 1 / rate(lambda: subprocess.run(command, capture_output=True, check=True)), "s"
        if importlib.util.find_spec("torch"):
            batches = buffer.batches(256)
            yield "`batches(256)` with `to_torch`", rate(lambda: next(batches).to_torch()), "batches/s"

        step = {"obs": np.zeros(17), "action": [0.0] * 6, "reward": 1, "next_obs": np.zeros(17), "terminated": False}
        with buffer.writer() as writer:
            yield "`add` of float64 arrays, a list and an int", rate(lambda: writer.add(step)), "steps/s"

        pixels = client.create("pixels", capacity=20_000, kind="prioritized")
        steps = [
            step | {name: np.ascontiguousarray(step[name].transpose(1, 2, 0)) for name in ("obs", "next_obs")}
            for step in atari_steps(20_000)
        ]
        with pixels.writer() as writer:
            yield "Channel-last Atari: `add`", rate(lambda: writer.add(steps.pop()), 0.2), "steps/s"
        yield "Channel-last Atari: `batches(32)`", rate(learner(pixels, 32)), "batches/s"

        tokens = client.create("tokens", capacity=20_000, schema={"tokens": rb.Field((None,), "int32")})
        rollouts = {"tokens": [np.random.randint(50_000, size=100 + 14 * n, dtype=np.int32) for n in range(64)]}
        yield "Rollouts of 100 to 1,000 tokens: append 64", 64 * rate(lambda: tokens.append(rollouts)), "rows/s"
        yield "The same: sample 64, padded", rate(lambda: tokens.sample(64).padded("tokens")), "batches/s"
