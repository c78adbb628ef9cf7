"""JAX runs in a child process: its threads would make the other tests' forks unsafe."""

import os
import subprocess
import sys

import numpy as np
import pytest

import replaybank as rb


def arrays_are_rows_and_priorities(jax, client):
    for dtype in ("float32", "bfloat16"):
        buffer = client.create(dtype, capacity=4, kind="prioritized", alpha=1, eps=0, min_size=1)
        values = jax.numpy.array([1, 3, 6], dtype)
        buffer.append({"x": values[:2]}, priorities=values[:2])
        with buffer.writer() as writer:
            writer.add({"x": values[2]}, priority=values[2])
        rows, batch = buffer.at(slice(None)), buffer.sample(32)
        assert rows["x"].tolist() == [1, 3, 6] and rows["x"].dtype == np.float32
        np.testing.assert_allclose(batch.probabilities, batch["x"] / 10, rtol=1e-6)
        rows.update_priorities(values**2)
        batch = buffer.sample(32)
        np.testing.assert_allclose(batch.probabilities, batch["x"] ** 2 / 46, rtol=1e-6)
        with pytest.raises(rb.InvalidRequest, match="JAX narrows"):
            buffer.update_priorities(jax.numpy.asarray(rows.ids), values)


def data_goes_into_a_jitted_function_that_is_traced_once(jax, client):
    buffer, numbers, traces = client.create("rows", capacity=27), np.arange(27), []
    buffer.append({"obs": {"pair": (numbers, 2.0 * numbers)}, "reward": numbers})

    @jax.jit
    def total(data):
        traces.append(None)
        return sum(data["obs"]["pair"]) + data["reward"]

    for _ in range(3):
        batch = buffer.sample(8)
        np.testing.assert_array_equal(total(batch.data), 4 * batch["reward"])
    assert len(traces) == 1


@pytest.mark.parametrize(
    "check", [arrays_are_rows_and_priorities, data_goes_into_a_jitted_function_that_is_traced_once]
)
def test_jax(client, check):
    command, environment = [sys.executable, __file__, check.__name__, client.url], os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    import jax

    globals()[sys.argv[1]](jax, rb.connect(sys.argv[2]))
