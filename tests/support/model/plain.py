"""The documented HTTP protocol, with msgpack bodies."""

from types import SimpleNamespace

import httpx
import msgpack
import numpy as np

import replaybank as rb


class PlainClient:
    def __init__(self, url):
        # A connection that is kept would be found dead after a restart.
        limits = httpx.Limits(max_keepalive_connections=0)
        headers = {"Content-Type": "application/msgpack"}
        self._http = httpx.Client(base_url=url, headers=headers, limits=limits, trust_env=False, timeout=30)

    def call(self, method, path, message):
        """Takes and gives NumPy arrays, and raises as the Python client would."""
        response = self._http.request(method, f"/v1/buffers/{path}", content=msgpack.packb(message, default=_encode))
        reply = msgpack.unpackb(response.content, object_hook=_decode)
        if response.is_error:
            raise getattr(rb, reply["error"])(reply["message"])
        return reply

    def close(self):
        self._http.close()


def as_batch(reply):
    """With the attributes of a `Batch`."""
    return SimpleNamespace(data=reply["rows"], **reply)


def _encode(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}


def _decode(node):
    if node.keys() == {"dtype", "shape", "data"}:
        return np.frombuffer(node["data"], node["dtype"]).reshape(node["shape"])
    return node
