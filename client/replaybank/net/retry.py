"""When to ask again and when to give up. It sends nothing, so every way of sending shares it."""

import logging
import math
import random
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

from ..calls.call import Call
from ..protocol import errors, wire
from ..protocol.messages import Rows
from .connection import Response
from .local_files import LocalFiles

logger = logging.getLogger("replaybank")

# A long wait is made of requests this long, so that its reason reaches the caller's log and a dead server is noticed.
WAIT_SLICE = 10.0
_GATEWAY_FAILURES = (502, 503, 504)
_STATUS_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class _Declined(ConnectionError):
    """The server answered that it cannot serve the request just now."""


class Attempts:
    """The attempts at one call. An unreachable server is retried for `retry_seconds`."""

    def __init__(
        self, call: Call, url: str, retry_seconds: float, silence: float | None = None, files: LocalFiles | None = None
    ) -> None:
        self._files = files
        self._call = call
        self._url = url
        self._retry_seconds = retry_seconds
        self._started = self._logged_at = time.monotonic()
        self._failing_since: float | None = None
        self._failures = 0
        self._waited = False
        self._may_have_arrived = False
        self._grace = silence or max(retry_seconds, 1.0)
        self.silence = self._grace  # How long the current attempt may hear nothing.

    @property
    def extra_headers(self) -> str:
        return self._files.header if self._files else ""

    def request(self) -> tuple[str, str, list[wire.Bytes]]:
        call, message = self._call, self._call.message
        if call.wait is not None:
            elapsed = time.monotonic() - self._started if self._waited or self._failures else 0.0
            timeout = min(max(call.wait - elapsed, 0.0), WAIT_SLICE)
            message = {**message, "timeout": timeout}
            if self._waited:
                message["waited"] = elapsed
                message.pop("update", None)  # The server applied it before it began to wait.
            self.silence = timeout + self._grace
        if call.method in ("GET", "DELETE"):
            query = urlencode({name: value for name, value in message.items() if value is not None}, doseq=True)
            return call.method, f"{call.path}?{query}", []
        return call.method, call.path, wire.encode(message)

    def accept(self, response: Response) -> Any:
        """The reply, or None to ask again at once. Raises the server's error, or ConnectionError to retry."""
        if response.media_type != wire.MEDIA_TYPE:
            if response.media_type.startswith(wire.MEDIA_FAMILY):
                raise errors.InvalidRequest(wire.mismatch(response.media_type, "server", "client"))
            # Nothing of the body is quoted: an error page may repeat the request's headers, token and all.
            problem = f"HTTP {response.status} {_STATUS_PHRASES.get(response.status, '')}".strip()
            if response.status in _GATEWAY_FAILURES:
                raise ConnectionError(problem)
            raise errors.Unavailable(f"{self._url} did not answer like a replaybank server: {problem}")
        reply = wire.decode(response.body)
        if response.status < 400:
            rows = reply.get("rows") or reply
            return reply if "delivery" not in rows or self._is_delivered(rows, len(response.body)) else None
        error = errors.BY_NAME.get(reply["error"], errors.ReplayError)(reply["message"], response.status)
        if isinstance(error, errors.Unavailable):
            raise _Declined(str(error))
        if isinstance(error, errors.Timeout) and self._call.wait is not None and not self._wait_is_over():
            if time.monotonic() >= self._logged_at + WAIT_SLICE * 0.9:
                self._logged_at = time.monotonic()
                logger.warning("%s", error)
            self._failing_since, self._failures, self._waited = None, 0, True
            return None
        raise error

    def delay_after(self, failure: Exception, silent_for: float = 0.0) -> float:
        """Seconds to sleep before the next attempt. Raises once the server counts as unavailable."""
        now = time.monotonic()
        if self._failing_since is None:
            self._failing_since = now - silent_for
        self._failures += 1
        if not isinstance(failure, _Declined):
            self._may_have_arrived = True
        # One failure proves nothing: the server may just have closed an idle connection.
        if self._failures == 1 and not silent_for:
            return 0.0
        if self._wait_is_over() and not self._may_have_arrived:
            raise errors.Timeout(str(failure))
        left = self._failing_since + self._retry_seconds - now
        if left <= 0 or self._wait_is_over() or "CERTIFICATE_VERIFY_FAILED" in str(failure):
            hint = "; is `replaybank serve` running there?" if isinstance(failure, ConnectionRefusedError) else ""
            raise errors.Unavailable(f"cannot reach {self._url}: {failure}{hint}") from failure
        if self._failures == 9 and WAIT_SLICE < left < math.inf:
            logger.warning("cannot reach %s (%s); trying for another %.0f s", self._url, failure, left)
        return min(left, 0.5, 0.005 * 2 ** min(self._failures, 8)) * random.SystemRandom().uniform(0.5, 1)

    def _is_delivered(self, rows: Rows, body_bytes: int) -> bool:
        delivery, rows["body_bytes"] = rows.pop("delivery"), body_bytes
        if "fault" in delivery and delivery["fault"][0]:
            raise errors.Damaged(delivery["fault"].tobytes().rstrip(b"\0").decode(errors="replace"))
        if self._files and "proof_in" in delivery:
            self._files.look_in(delivery["proof_in"])
        if self._files and "folder" in delivery and not self._files.read_into(rows, delivery["folder"]):
            self._files = None
            return False
        return True

    def _wait_is_over(self) -> bool:
        return self._call.wait is not None and time.monotonic() - self._started >= self._call.wait - 0.002
